"""Chooses between PyTorch's deterministic and fastest kernels, and replaces two that are not repeatable on CUDA."""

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
    """Set up the kernels, and return Lightning's `deterministic` argument for `trainer.deterministic`."""
    if accelerator == "cpu":
        return bool(deterministic)
    replace_kernels("CUDA")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    if deterministic is None:  # in warn-only mode, PyTorch would still use cuDNN's attention
        torch.backends.cuda.enable_cudnn_sdp(False)
    return "warn" if deterministic is None else deterministic


@contextmanager
def in_mode(*, deterministic: bool, warn_only: bool) -> Iterator[None]:
    """Context in which PyTorch's determinism flags have these values. Does nothing if determinism is off."""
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
    """Return the operation that PyTorch's warning or error names as non-deterministic, or None."""
    found = _NO_KERNEL.search(message)
    return found and found[1].rpartition("Error: ")[2].strip()


@functools.cache
def replace_kernels(backend: str) -> torch.library.Library:
    """Override the operators for as long as the returned library lives. None has a backend-specific kernel."""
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
    """Compute the NLL loss for inputs of more than two dimensions. CUDA's kernel sums in an arbitrary order."""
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
    """Run a recurrent network one layer at a time, with PyTorch's dropout in between.

    cuDNN's dropout has its own generator, which synchronizes with the GPU and is rebuilt at each reseeding.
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
