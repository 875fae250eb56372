"""Finds the attribute that a dotted key of `ramps` names, and whether setting it can have any effect."""

import functools
import inspect
from collections.abc import Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

from stagewise.errors import StagewiseError, did_you_mean
from stagewise.nested import children
from stagewise.user_state.attribute_reads import is_read_in_steps

_ABSENT = object()


def _step(holder: Any, name: str) -> tuple[Any, Any]:
    """Return the object that really holds `name`, and the value there."""
    if isinstance(holder, functools.partial):
        parameter = inspect.signature(holder).parameters.get(name)
        return holder, _ABSENT if parameter is None else parameter.default
    if isinstance(holder, Mapping) or (isinstance(holder, Sequence) and name.isdecimal()):
        return holder, next((item for key, item in children(holder) if str(key) == name), _ABSENT)
    if isinstance(holder, Subset) and name not in vars(holder):
        return _step(holder.dataset, name)
    if hasattr(type(holder), "get_base_model") and name not in (*vars(holder), *holder._modules):
        return _step(holder.get_base_model(), name)  # PEFT's wrapper forwards a read, but not an assignment
    return holder, getattr(holder, name, _ABSENT)


@dataclass(frozen=True)
class Attribute:
    """A number that an object holds: as an attribute, an item, or an argument of a partial function."""

    path: tuple[Any, ...]  # the objects from the root to the one that holds it
    name: str

    @classmethod
    def find(cls, root: Any, key: str) -> "Attribute":
        """Raise an error that follows the ramp's name, unless `key` leads from `root` to a number."""
        path, value = [], root
        for name in key.split("."):
            holder, value = _step(value, name)
            path.append(holder)
            if value is _ABSENT:
                raise StagewiseError(f'names "{name}", which {_described(holder)} does not have.{_hint(holder, name)}')
        is_tensor = isinstance(value, torch.Tensor) and value.numel() == 1 and not isinstance(value, nn.Parameter)
        if not is_tensor and (isinstance(value, bool) or not isinstance(value, int | float)):
            inner = " For its rate, add .p to the key." if hasattr(value, "p") else ""
            raise StagewiseError(f"names a {type(value).__name__}, but only a number can be ramped.{inner}")
        descriptor = inspect.getattr_static(type(holder), name, None)
        if isinstance(holder, tuple) or (isinstance(descriptor, property) and descriptor.fset is None):
            raise StagewiseError("names a value that is read-only. Make it an ordinary attribute.")
        return cls(tuple(path), name)

    def get(self) -> Any:
        value = _step(self.path[-1], self.name)[1]
        return value.clone() if isinstance(value, torch.Tensor) else value

    def set(self, value: Any) -> None:
        holder, current = _step(self.path[-1], self.name)
        if isinstance(current, torch.Tensor):
            current.fill_(value.reshape(()) if isinstance(value, torch.Tensor) else value)
        elif isinstance(holder, functools.partial):
            holder.keywords[self.name] = value
        elif isinstance(holder, MutableMapping):
            holder[next(key for key in holder if str(key) == self.name)] = value
        elif isinstance(holder, MutableSequence) and self.name.isdecimal():
            holder[int(self.name)] = value
        else:
            setattr(holder, self.name, value)

    def is_read(self, users: Iterable[Any], readers: Iterable[Any] = ()) -> bool:
        """Whether any code reads it during a step. None does if a constructor has handed its value on.

        It may be read by the objects on its path, by those of `users` that refer to its holder, and by `readers`.
        """
        holder = self.path[-1]
        is_property = isinstance(inspect.getattr_static(type(holder), self.name, None), property)
        if isinstance(holder, functools.partial) or self.name.isdecimal() or is_property:
            return True
        referring = [one for one in users if any(value is holder for value in getattr(one, "__dict__", {}).values())]
        return is_read_in_steps(holder, self.name, [*self.path, *referring, *readers])

    def refuse_unread(self, users: Iterable[Any], readers: Iterable[Any] = ()) -> None:
        if not self.is_read(users, readers):
            raise StagewiseError(
                f'would have no effect: {_described(self.path[-1])} has "{self.name}", but it is read only while '
                "something is built, or at the start of a pass. Name the attribute of the part that uses the value, "
                "or read it for each sample or step."
            )


def _described(holder: Any) -> str:
    return str(getattr(getattr(holder, "func", None), "__name__", type(holder).__name__))


def _hint(holder: Any, name: str) -> str:
    if name in getattr(holder, "hparams", ()):
        return f" Did you mean hparams.{name}?"
    known = holder if isinstance(holder, Mapping) else [one for one in dir(holder) if not one.startswith("_")]
    return did_you_mean(name, known) or " Keep the value in an attribute, and read it where it is used."
