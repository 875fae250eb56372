"""Records how a training step calls the model, so that the calls can be replayed outside a step."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torchmetrics import Metric

from stagewise.checkpoints.codec import NotPortable, decode, encode
from stagewise.patches.replacing import replaced
from stagewise.training.model.train_module import train_module

_MAX_CALLS = 8
_MAX_ROWS = 4
_MAX_BYTES = 1 << 26


@dataclass(frozen=True)
class Call:
    """One call of a submodule. A stage's probe.pt stores these fields."""

    path: str  # of the submodule
    arguments: Any  # the positional and the keyword ones, encoded as in a checkpoint

    def make(self, root: nn.Module, change: Any) -> Any:
        """Replay the call, with `change` applied to each tensor among the arguments."""
        args, kwargs = apply_to_collection(decode(self.arguments), Tensor, change)
        return root.get_submodule(self.path)(*args, **kwargs)


class CallRecorder:
    """Keeps the outermost calls of the module's `forward` and of its submodules, with a few samples each."""

    def __init__(self, root: LightningModule, batch_size: int) -> None:
        self.root = root
        self.batch_size = batch_size
        self.paths = {module: path for path, module in root.named_modules() if path and not isinstance(module, Metric)}
        self.calls: list[Call] = []
        self.depth = 0  # nesting of the running calls
        self.bytes = 0

    @contextmanager
    def recording(self, *, is_compiled: bool) -> Iterator[None]:
        """Context in which calls are recorded. Compiled code gets no hooks, as they could change its rounding."""
        with ExitStack() as stack:
            if observing := train_module(self.root).observing_inputs(self._note_inputs):
                stack.enter_context(observing)
            elif not is_compiled:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*when there are global hooks")
                stack.enter_context(torch_module.register_module_forward_pre_hook(self._enter))
                hook = stack.enter_context(torch_module.register_module_forward_hook(self._leave, with_kwargs=True))
                # PyTorch leaves this entry behind, and would warn of it at each call of a compiled module.
                stack.callback(torch_module._global_forward_hooks_with_kwargs.pop, hook.id, None)  # noqa: SLF001
                stack.enter_context(self._watching_forward())
            yield

    def _note_inputs(self, inputs: Any) -> None:
        if isinstance(inputs, Mapping):
            self._note("model", (), dict(inputs))
        else:
            self._note("model", (inputs,), {})

    def _enter(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and module in self.paths:
            self.depth += 1

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and module in self.paths:
            self.depth -= 1
            if not self.depth:
                self._note(self.paths[module], args, kwargs)

    @contextmanager
    def _watching_forward(self) -> Iterator[None]:
        """Record the module's calls of `self.forward(x)`, which no hook sees."""
        forward = self.root.forward

        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            if not self.depth:
                self._note("", args, kwargs)
            self.depth += 1
            try:
                return forward(*args, **kwargs)
            finally:
                self.depth -= 1

        with replaced(self.root, "forward", watched_forward):
            yield

    def _note(self, path: str, args: Any, kwargs: Any) -> None:
        try:
            arguments = encode((args, kwargs))
        except NotPortable:
            return
        tensors: list[Tensor] = []
        apply_to_collection(arguments, Tensor, tensors.append)
        if len(self.calls) == _MAX_CALLS or any(tensor.layout != torch.strided for tensor in tensors):
            return
        has_rows = all(tensor.shape[:1] == (self.batch_size,) for tensor in tensors)
        rows = slice(_MAX_ROWS) if has_rows else ...
        self.bytes += sum(tensor[rows].nbytes for tensor in tensors)
        if self.bytes <= _MAX_BYTES:
            copied = apply_to_collection(arguments, Tensor, lambda tensor: tensor.detach()[rows].to("cpu", copy=True))
            self.calls.append(Call(path, copied))
