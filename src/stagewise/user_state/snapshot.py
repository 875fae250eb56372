"""An in-memory copy of the user's state, to detect what their code changes and to undo that."""

import enum
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stagewise.runtime import devices
from stagewise.user_state import generators
from stagewise.user_state.generators import iterators_in
from stagewise.user_state.owners import (
    Search,
    as_owners,
    attributes_of,
    is_private_to_library,
    is_shared,
    label_of,
    remove_attribute,
    set_attribute,
)
from stagewise.user_state.user_code import package_of

_MAX_FOLLOWED_ITEMS = 256
_MAX_COPIED_ELEMENTS = 1 << 24  # of one tensor
_MAX_COPIED_WEIGHTS = 1 << 22  # of all parameters together
_SAMPLED_ELEMENTS = 256
_SCALARS = {type(None), bool, int, float, str, bytes}
_WITHOUT_STATE = (type, FunctionType, BuiltinFunctionType, torch.dtype, torch.device, PurePath, enum.Enum, np.generic)
_ABSENT = object()


class Change(NamedTuple):
    """One attribute of one owner."""

    path: str
    name: str


def sampled(tensor: Tensor, count: int = _SAMPLED_ELEMENTS) -> Tensor:
    """Return up to `count` evenly spaced values of a dense tensor."""
    flat = tensor.detach().reshape(-1)
    return flat[:: (len(flat) // count + 1) | 1].clone(memory_format=torch.contiguous_format)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _SCALARS and bool(one == other))


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


class _Record(Protocol):
    def has_changed(self) -> bool: ...

    def restore(self) -> None: ...


class _Items:
    """A record of a container's items."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.before = self._items()

    def _items(self) -> list[Any]:
        if isinstance(self.container, dict):
            return [*self.container, *self.container.values()]
        return list(self.container)

    def has_changed(self) -> bool:
        now = self._items()
        return len(now) != len(self.before) or not all(map(_is_same, self.before, now))

    def restore(self) -> None:
        if not self.has_changed():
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
    """A record of a tensor's values. Without `copies` it keeps only a sample, which detects but cannot undo."""

    def __init__(self, tensor: Tensor, *, copies: bool) -> None:
        self.tensor = tensor
        self.copies = copies
        self.memory = tensor.detach()  # keeps the old storage after an assignment to `.data`
        self.before = tensor.detach().clone() if copies else sampled(tensor)

    def has_changed(self) -> bool:
        now = self.tensor if self.copies else sampled(self.tensor)
        is_alike = (now.shape, now.dtype, now.device) == (self.before.shape, self.before.dtype, self.before.device)
        return not (is_alike and torch.equal(_bytes_of(now), _bytes_of(self.before)))

    def restore(self) -> None:
        if not self.copies and self.tensor.data_ptr() != self.memory.data_ptr():
            self.tensor.data = self.memory
        if not self.copies or (self.tensor.is_cpu and not self.has_changed()):  # a GPU check would synchronize
            return
        with torch.inference_mode(self.tensor.is_inference()):
            if self.before.shape == self.tensor.shape and 0 not in self.tensor.stride():
                devices.overwrite(self.tensor, self.before)
            else:
                self.tensor.data = self.before.clone()


class _GeneratorState:
    def __init__(self, generator: generators.Generator) -> None:
        self.generator = generator
        self.before = generators.state_of(generator)

    def has_changed(self) -> bool:
        return bool(generators.state_of(self.generator) != self.before)

    def restore(self) -> None:
        generators.set_state(self.generator, self.before)


def _entries(owner: Any) -> dict[str, Any]:
    found = attributes_of(owner)
    return {**found, **dict(owner._buffers.items())} if isinstance(owner, nn.Module) else found


class Snapshot:
    """The attributes, containers, tensors and generators within some roots, as they are now."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        search: Search | None = None,
        *,
        weights: bool = False,
        only_shared: bool = False,
    ) -> None:
        """`weights` includes the modules' parameters. `only_shared` limits the snapshot to globals and classes."""
        self.search = search or Search()
        owners = self.search.owners(as_owners(roots, self.search))
        self.owners = {path: owner for path, owner in owners.items() if is_shared(path) or not only_shared}
        self.before = {path: _entries(owner) for path, owner in self.owners.items()}
        self.records: list[tuple[Change, _Record]] = []
        self.is_partial = False  # whether it found an object of an unknown kind, or a tensor too large to copy
        self.seen = set(map(id, self.owners.values()))
        modules = {path: owner for path, owner in self.owners.items() if isinstance(owner, nn.Module)}
        self.buffer_names = {path: set(module._buffers.keys()) for path, module in modules.items()}
        self.classes = {path: type(owner) for path, owner in self.owners.items()}
        self.hooks = [
            (path, _Items(hooks))
            for path, one in modules.items()
            for hooks in (one._forward_pre_hooks, one._forward_hooks)
        ]
        parameters = {
            Change(path, name): parameter
            for path, module in modules.items()
            for name, parameter in module._parameters.items()
            if parameter is not None and not is_lazy(parameter)
        }
        self.parameters = parameters if weights else {}
        are_few = sum(parameter.numel() for parameter in self.parameters.values()) <= _MAX_COPIED_WEIGHTS
        for change, parameter in self.parameters.items():
            self._add_tensor(change, getattr(parameter, "_local_tensor", parameter), copies=are_few)
        self.seen.update(map(id, parameters.values()))
        for path, entries in self.before.items():
            for name, value in entries.items():
                self._add(Change(path, name), value)

    def _add(self, change: Change, value: Any) -> None:
        if type(value) in _SCALARS or id(value) in self.seen or self.search.leave_out(value):
            return
        self.seen.add(id(value))
        if isinstance(value, np.ndarray):
            if (
                value.dtype.kind in "bif"
                and value.flags.writeable
                and value.flags.c_contiguous
                and value.dtype.isnative
            ):
                self._add_tensor(change, torch.from_numpy(value), copies=value.size <= _MAX_COPIED_ELEMENTS)
        elif isinstance(value, Tensor):
            if not is_lazy(value) and value.grad_fn is None:
                self._add_tensor(change, value, copies=value.numel() <= _MAX_COPIED_ELEMENTS)
        elif isinstance(value, dict | list | tuple | set | deque):
            if not isinstance(value, tuple):
                self.records.append((change, _Items(value)))
            if len(value) <= _MAX_FOLLOWED_ITEMS:
                for item in value.values() if isinstance(value, dict) else value:
                    self._add(change, item)
        elif generators.is_generator(value):
            self.records.append((change, _GeneratorState(value)))
        elif not isinstance(value, _WITHOUT_STATE) and package_of(type(value)) != "stagewise":
            self.is_partial = True

    def _add_tensor(self, change: Change, tensor: Tensor, *, copies: bool) -> None:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested):
            self.records.append((change, _Values(tensor, copies=copies)))
            self.is_partial |= not copies

    def _assigned(self) -> Iterator[tuple[Change, Any]]:
        """Yield the attributes that were set or removed since the snapshot, with their current values."""
        for path, before in self.before.items():
            now = _entries(self.owners[path])
            for name in {**before, **now}:
                if not _is_same(before.get(name, _ABSENT), now.get(name, _ABSENT)):
                    yield Change(path, name), now.get(name, _ABSENT)

    def changes(self, *, with_graphs: bool = False) -> list[Change]:
        """Return what has changed since the snapshot, except attributes that are private to a library.

        Tensors in an autograd graph are useless to the next forward pass, so they are included only `with_graphs`.
        """
        found = [
            change
            for change, value in self._assigned()
            if with_graphs or not (isinstance(value, Tensor) and value.grad_fn is not None)
        ]
        found += [change for change, record in self.records if record.has_changed()]
        return [
            change
            for change in dict.fromkeys(found)
            if self.is_tensor_of_module(change)
            or not is_private_to_library(self.owners[change.path], change.name, self.value_of(change))
        ]

    def value_of(self, change: Change) -> Any:
        """Return the object that the attribute held when the snapshot was taken."""
        return self.parameters.get(change, self.before[change.path].get(change.name))

    def is_tensor_of_module(self, change: Change) -> bool:
        return change in self.parameters or change.name in self.buffer_names.get(change.path, ())

    def describe(self, change: Change) -> str:
        return f"{label_of(change.path, self.owners[change.path])}.{change.name}"

    def iterators(self, *, with_files: bool) -> list[Change]:
        """Return the attributes that hold an iterator, whose state can be neither compared nor restored."""
        return [
            Change(path, name)
            for path, entries in self.before.items()
            for name, value in entries.items()
            if iterators_in(value, with_files=with_files)
        ]

    def restore(self, only: Collection[Change] | None = None, *, with_hooks: bool = True) -> None:
        """Undo all changes, or `only` these. A lazy module that has been materialized is left as it is."""
        alike = {path for path, kind in self.classes.items() if type(self.owners[path]) is kind}
        for change, _ in list(self._assigned()):
            if change.path in alike and (only is None or change in only):
                self._assign_again(change)
        for change, record in self.records:
            if only is None or change in only:
                record.restore()
        # Hooks are restored along with the flags that record whether they are installed.
        for path, hooks in self.hooks if with_hooks and only is None else ():
            if path in alike:
                hooks.restore()

    def _assign_again(self, change: Change) -> None:
        owner, (path, name) = self.owners[change.path], change
        value = self.before[path].get(name, _ABSENT)
        if isinstance(owner, nn.Module) and (name in owner._buffers or name in self.buffer_names[path]):
            if name in self.buffer_names[path]:
                owner._buffers[name] = value
            else:
                del owner._buffers[name]
        elif value is _ABSENT:
            remove_attribute(owner, name)
        else:
            set_attribute(owner, name, value)
