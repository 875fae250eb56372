"""`trainer.recompute`: a module's activations are not kept, but computed again in the backward pass."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagewise.data.seeds import GeneratorStates, generators_restored
from stagewise.user_state.owners import LIBRARIES, Search
from stagewise.user_state.snapshot import Snapshot

_thread = threading.local()


def is_recomputing() -> bool:
    """Whether this thread is recomputing an earlier forward pass."""
    return getattr(_thread, "is_recomputing", False)


def recompute(module: nn.Module) -> None:
    # A partial, unlike a closure, follows the module into a copy of it.
    module.forward = partial(_forward, module, vars(module).get("forward"))


def _forward(module: nn.Module, own_forward: Any, *args: Any, **kwargs: Any) -> Any:
    forward = partial(own_forward or type(module).forward.__get__(module), **kwargs)
    if not torch.is_grad_enabled() or is_recomputing():
        return forward(*args)
    if torch.compiler.is_compiling():
        return checkpoint(forward, *args, use_reentrant=False)
    again = _Repetition(partial(_state_of, module, args, kwargs))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), again))


def _state_of(module: nn.Module, args: Any, kwargs: Any) -> Snapshot:
    """Snapshot what a forward pass may change: buffers, attributes, and arguments such as a cache."""
    buffers = set(module.buffers())

    def leave_out(value: Any) -> bool:
        return isinstance(value, Tensor) and value not in buffers

    roots = {"module": module, "arguments": SimpleNamespace(args=args, kwargs=kwargs)}
    return Snapshot(roots, Search(libraries=LIBRARIES - {"transformers"}, leave_out=leave_out))


class _Repetition:
    """Context in which state and generators are as the first pass found them. Changes inside it are undone."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self.take_snapshot = take_snapshot
        self.at_first = take_snapshot()
        self.generators = GeneratorStates.now()
        self.undoing = ExitStack()

    def __enter__(self) -> None:
        # The backward pass has hooks of its own, which stay.
        self.undoing.callback(self.take_snapshot().restore, with_hooks=False)
        self.undoing.enter_context(generators_restored())
        self.undoing.callback(setattr, _thread, "is_recomputing", is_recomputing())
        _thread.is_recomputing = True
        self.at_first.restore(with_hooks=False)
        self.generators.restore()

    def __exit__(self, *error: object) -> None:
        self.undoing.close()
