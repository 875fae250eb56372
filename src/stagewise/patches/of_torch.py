"""Patches of PyTorch. Each wrapper gets the original as first argument."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stagewise.patches.replacing import replace


def wrap_unscaling(scaler: Any, wrapper: Callable[..., Any]) -> None:
    replace(scaler, "_unscale_grads_", functools.partial(wrapper, scaler._unscale_grads_))


@contextmanager
def observing_eval_calls(observer: Callable[[nn.Module], None]) -> Iterator[None]:
    """Call `observer` with each module that is put into eval mode, but not from compiled code."""
    plain_train = nn.Module.train

    def train(self: nn.Module, mode: bool = True) -> Any:
        if not (mode or torch.compiler.is_compiling()):
            observer(self)
        return plain_train(self, mode)

    nn.Module.train = train  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.train = plain_train  # type: ignore[method-assign]
