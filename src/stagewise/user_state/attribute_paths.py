"""Finds the attribute that a dotted key of `ramps` names, and whether setting it can have any effect."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

from stagewise.errors import StagewiseError, did_you_mean
from stagewise.nested import children
from stagewise.user_state.user_code import names_in_code

_ABSENT = object()
# These functions copy or show an attribute. None of them reads it during a step.
_NOT_IN_A_STEP = (
    *("__init__", "__post_init__", "__repr__", "__eq__", "extra_repr", "setup", "prepare_data", "configure_optimizers"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "state_dict", "load_state_dict", "shard"),
)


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

    def refuse_unread(self, users: Iterable[Any], readers: Iterable[Any] = ()) -> None:
        """Raise if no code reads it during a step, as when a constructor has handed its value on.

        It may be read by the objects on its path, by those of `users` that refer to its holder, and by `readers`.
        """
        holder = self.path[-1]
        if isinstance(holder, functools.partial) or self.name.isdecimal():
            return
        referring = [one for one in users if any(value is holder for value in getattr(one, "__dict__", {}).values())]
        kinds = {type(one) for one in (*self.path, *referring, *readers)}
        is_property = isinstance(inspect.getattr_static(type(holder), self.name, None), property)
        if not is_property and not any(self.name in names_in_code(code) for code in _code_of_steps(kinds)):
            raise StagewiseError(
                f'would have no effect: {_described(holder)} has "{self.name}", but reads it only while it is built. '
                "Name the attribute of the part that uses the value."
            )


def _described(holder: Any) -> str:
    return str(getattr(getattr(holder, "func", None), "__name__", type(holder).__name__))


def _hint(holder: Any, name: str) -> str:
    if name in getattr(holder, "hparams", ()):
        return f" Did you mean hparams.{name}?"
    known = holder if isinstance(holder, Mapping) else [one for one in dir(holder) if not one.startswith("_")]
    return did_you_mean(name, known) or " Keep the value in an attribute, and read it where it is used."


def _code_of_steps(kinds: Iterable[type]) -> Iterator[CodeType]:
    """Yield the code of the classes' methods and of their modules' functions, as far as a step may run it."""
    classes = {base for kind in kinds for base in kind.__mro__}
    modules = {sys.modules.get(base.__module__) for base in classes}
    for namespace in (*classes, *filter(None, modules)):
        for name, member in list(vars(namespace).items()):
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if not isinstance(function, FunctionType):
                continue
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            if name in _NOT_IN_A_STEP:  # but it may make a function that is called later
                inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
                yield from (one for one in inner if not one.co_name.endswith(("comp>", "expr>")))
            else:
                yield code
