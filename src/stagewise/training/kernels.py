"""Chooses between PyTorch's deterministic kernels and its fastest, and replaces two that CUDA has no good form of."""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.utils.deterministic
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

_NO_KERNEL = re.compile(r"([^\n]*?) (does not have a deterministic implementation|defaults to a non-deterministic)")
_NONE, _SUM = 0, 2  # ATen's numbers for a loss's reduction
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def choose(deterministic: bool | None, accelerator: str) -> bool | Literal["warn"]:
    """Lightning's `deterministic` for the config's."""
    if accelerator == "cpu":
        return bool(deterministic)
    replace_kernels("CUDA")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    if deterministic is None:  # PyTorch avoids it by itself only where it would raise
        torch.backends.cuda.enable_cudnn_sdp(False)
    return "warn" if deterministic is None else deterministic


@contextmanager
def in_mode(*, deterministic: bool, warn_only: bool) -> Iterator[None]:
    """In here, a stage that uses deterministic kernels has these settings of PyTorch's."""
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    before = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=before)


def operation_named_in(message: str) -> str | None:
    """The operation, if this is PyTorch's warning or error about one without a deterministic kernel."""
    found = _NO_KERNEL.search(message)
    return found and found[1].rpartition("Error: ")[2].strip()


@functools.cache
def replace_kernels(backend: str) -> torch.library.Library:
    """For as long as the result lives. The operators that are replaced have no kernel of their own for a backend."""
    library = torch.library.Library("aten", "IMPL")
    for key in (backend, f"Autograd{backend}"):
        library.impl("nll_loss2d", _nll_loss2d, key)
    for name in _RECURRENT:
        library.impl(f"{name}.input", functools.partial(_padded, getattr(aten, name).input), f"Autograd{backend}")
        library.impl(f"{name}.data", functools.partial(_packed, getattr(aten, name).data), f"Autograd{backend}")
    return library


def _nll_loss2d(
    scores: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1, ignore_index: int = -100
) -> Tensor:
    """The cross-entropy of logits with more than two dimensions. CUDA's kernel adds the items up in any order."""
    if reduction == _NONE or not torch.are_deterministic_algorithms_enabled():
        return aten.nll_loss2d_forward(scores, target, weight, reduction, ignore_index)[0]  # type: ignore[no-any-return]
    total: Tensor = aten.nll_loss2d_forward(scores, target, weight, _NONE, ignore_index)[0]
    summed = total.sum(dtype=torch.promote_types(total.dtype, torch.float32))
    if reduction != _SUM:
        labelled = target != ignore_index
        items = labelled if weight is None else weight[torch.where(labelled, target, 0).long()] * labelled
        summed = summed / items.sum(dtype=summed.dtype)
    return summed.to(total.dtype)


def _padded(operator: Any, inputs: Tensor, *arguments: Any) -> Any:
    return _layer_by_layer(operator, inputs, (), *arguments)


def _packed(operator: Any, inputs: Tensor, batch_sizes: Tensor, *arguments: Any) -> Any:
    return _layer_by_layer(operator, inputs, (batch_sizes,), *arguments)


def _layer_by_layer(
    operator: Any,
    inputs: Tensor,
    batch_sizes: Sequence[Tensor],
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    trains: bool,
    *layout: bool,
) -> Any:
    """A recurrent network, with PyTorch's dropout between its layers.

    cuDNN's has a generator of its own, which waits for the GPU and is built again at each reseeding.
    """
    run = functools.partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)  # noqa: SLF001
    if not (dropout and trains):
        return run(inputs, *batch_sizes, state, weights, has_biases, layers, dropout, trains, *layout)
    is_lstm, each = isinstance(state, Sequence), len(weights) // layers
    states = zip(*(part.chunk(layers) for part in (state if is_lstm else [state])), strict=True)
    ends = []
    for layer, start in enumerate(states):
        inputs = functional.dropout(inputs, dropout) if layer else inputs
        own = weights[layer * each : (layer + 1) * each]
        inputs, *end = run(inputs, *batch_sizes, start if is_lstm else start[0], own, has_biases, 1, 0.0, True, *layout)
        ends.append(end)
    return inputs, *(torch.cat(parts) for parts in zip(*ends, strict=True))
