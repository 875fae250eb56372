"""Tells what a piece of the user's code has changed in the objects that it can reach, and undoes that."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import data

LIBRARIES = {
    *("lightning", "pytorch_lightning", "lightning_fabric", "torch", "numpy", "omegaconf", "stagewise"),
    *("wandb", "tensorboard", "tqdm", "rich", "transformers", "tokenizers", "datasets", "pyarrow", "pandas"),
}
"""Their objects hold no state of the experiment, or it is saved in another way."""

_FRAMEWORK = {*vars(LightningModule()), "forward"} - {"_buffers", "training"}
_PYTHONS = sys.stdlib_module_names - {"__main__"}
_MAX_FOLLOWED_ITEMS = 256
_MAX_COPIED_ELEMENTS = 1 << 20
_SCALARS = (bool, int, float, str, bytes)
_ABSENT = object()


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    # A tensor that is part of a graph is of no use to the next forward pass.
    if isinstance(other, Tensor) and other.grad_fn is not None:
        return True
    return type(one) is type(other) and type(one) in _SCALARS and bool(one == other)


def _attributes(owner: Any) -> dict[str, Any]:
    ignored = _FRAMEWORK if isinstance(owner, nn.Module) else ()
    return {name: value for name, value in vars(owner).items() if name not in ignored and not name.startswith("__")}


class _Attributes:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.before = _attributes(owner)

    def _changed_names(self) -> list[str]:
        now = _attributes(self.owner)
        names = {**self.before, **now}
        return [name for name in names if not _is_same(self.before.get(name, _ABSENT), now.get(name, _ABSENT))]

    def change(self) -> str | None:
        return next((f".{name}" for name in self._changed_names()), None)

    def restore(self) -> None:
        is_class = isinstance(self.owner, type)
        for name in self._changed_names():
            if name not in self.before:
                delattr(self.owner, name)
            elif is_class:
                setattr(self.owner, name, self.before[name])
            else:
                vars(self.owner)[name] = self.before[name]


class _Items:
    def __init__(self, container: Any) -> None:
        self.container = container
        self.before = self._items()

    def _items(self) -> list[Any]:
        if isinstance(self.container, dict):
            return [*self.container, *self.container.values()]
        return list(self.container)

    def change(self) -> str | None:
        now = self._items()
        return None if len(now) == len(self.before) and all(map(_is_same, self.before, now)) else ""

    def restore(self) -> None:
        if self.change() is None:
            return
        self.container.clear()
        if isinstance(self.container, dict):
            count = len(self.before) // 2
            for key, value in zip(self.before[:count], self.before[count:], strict=True):
                self.container[key] = value
        elif isinstance(self.container, set):
            self.container.update(self.before)
        else:
            self.container.extend(self.before)


class _Values:
    """Of a tensor. For a large one, only PyTorch's count of its changes is kept."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.before = tensor.detach().clone() if tensor.numel() <= _MAX_COPIED_ELEMENTS else None
        self.version = self._version()

    def _version(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version  # noqa: SLF001

    def change(self) -> str | None:
        if self.before is None:
            return None if self._version() == self.version else ""
        if self.before.shape != self.tensor.shape:
            return ""
        same = (self.before == self.tensor) | (self.before.isnan() & self.tensor.isnan())
        return None if same.all() else ""

    def restore(self) -> None:
        if self.before is not None and self.before.shape == self.tensor.shape:
            self.tensor.data.copy_(self.before)


class MutableState:
    """A record of the attributes, containers and tensors within the roots, as they are now."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        leave_out: Callable[[Any], bool] = lambda value: False,
        libraries: Collection[str] = LIBRARIES,
    ) -> None:
        """A root may also be a class or a Python module. The objects of `libraries` are not looked into."""
        self.leave_out = leave_out
        self.libraries = libraries
        self.records: list[tuple[str, _Attributes | _Items | _Values]] = []
        self.seen: dict[int, Any] = {}
        self.waiting: deque[tuple[str, Any]] = deque()
        for name, root in roots.items():
            if isinstance(root, type | ModuleType):
                self._add_attributes(name, root)
            else:
                self.waiting.append((name, root))
        while self.waiting:
            self._add(*self.waiting.popleft())

    def _add(self, name: str, value: Any) -> None:
        if value is None or type(value) in _SCALARS or id(value) in self.seen or self.leave_out(value):
            return
        self.seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "bif" and value.flags.writeable and value.flags.c_contiguous:
                self.records.append((name, _Values(torch.from_numpy(value))))
        elif isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not is_lazy(value):
                self.records.append((name, _Values(value)))
        elif isinstance(value, dict | list | tuple | set | deque):
            self._add_items(name, value)
        elif self._is_users(value):
            self._add_attributes(name, value)

    def _add_items(self, name: str, container: Any) -> None:
        if not isinstance(container, tuple):
            self.records.append((name, _Items(container)))
        if len(container) <= _MAX_FOLLOWED_ITEMS:
            items = container.items() if isinstance(container, dict) else enumerate(container)
            self.waiting += [(f"{name}.{key}", item) for key, item in items]

    def _add_attributes(self, name: str, owner: Any) -> None:
        record = _Attributes(owner)
        self.records.append((name, record))
        self.waiting += [(f"{name}.{key}", value) for key, value in record.before.items()]
        if isinstance(owner, nn.Module):
            members = (*owner.named_children(), *owner.named_parameters(recurse=False))
            self.waiting += [(f"{name}.{key}", member) for key, member in members]

    def _is_users(self, value: Any) -> bool:
        if isinstance(value, nn.Module | SimpleNamespace):
            return True
        if isinstance(value, type | ModuleType | FunctionType | MethodType | data.Dataset | torch.optim.Optimizer):
            return False
        package = type(value).__module__.partition(".")[0]
        return hasattr(value, "__dict__") and package not in self.libraries and package not in _PYTHONS

    def changes(self) -> list[str]:
        """The names of what has changed since."""
        found = [(name, record.change()) for name, record in self.records]
        return [(name + change).replace("._buffers", "") for name, change in found if change is not None]

    def restore(self) -> None:
        for _, record in self.records:
            record.restore()
