"""Lets Stagewise run a model for its own purposes, without that changing what the model does next."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from stagewise.data.seeds import GENERATORS, generators_restored

_MAX_COPIED_ELEMENTS = 1 << 24
_TORCHS_OWN = set(vars(nn.Module()))


@contextmanager
def without_side_effects(root: nn.Module) -> Iterator[None]:
    """In here, modules work on copies of their buffers and attributes, log nothing and need no gradients."""
    before = {module: dict(vars(module)) for module in root.modules()}
    for module, attributes in before.items():
        vars(module).update({name: _copied(value) for name, value in attributes.items() if name not in _TORCHS_OWN})
        vars(module)["_buffers"] = {name: _copied(buffer) for name, buffer in attributes["_buffers"].items()}
        if isinstance(module, LightningModule):
            vars(module).update(log=_do_nothing, log_dict=_do_nothing)
    try:
        with generators_restored(), torch.no_grad():
            yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def _copied(value: Any) -> Any:
    """A copy of what code may change in place; the value itself if it is too large or of another kind."""
    if type(value) is torch.Tensor and value.numel() <= _MAX_COPIED_ELEMENTS:
        return value.detach().clone()
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = copy.copy(item) if type(item) in (list, deque) else item
        return copied
    return copy.copy(value) if type(value) in (list, set, deque) else value


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
