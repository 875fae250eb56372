"""Finds the objects that hold the user's state, and reads and sets their attributes.

An owner is a module, a helper object, a function with a closure, a class, or the globals of a Python module. Each has
a path, which is the same in every process that builds the same objects.
"""

import collections
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import nn
from torch.utils import data

from stagewise.nested import children
from stagewise.user_state.user_code import Globals, NamedCode, is_users, methods_of, names_in, package_of

LIBRARIES = frozenset(
    {
        *("lightning", "pytorch_lightning", "lightning_fabric", "torch", "numpy", "omegaconf", "stagewise"),
        *("wandb", "tensorboard", "tqdm", "rich", "transformers", "tokenizers", "datasets", "pyarrow", "pandas"),
        *(sys.stdlib_module_names - {"__main__"}),
    }
)
"""Packages whose objects hold no state of the experiment, or whose state is saved in another way."""

GLOBALS, CLASS, FUNCTION, CALLBACK, OPTIMIZER = "globals of ", "class ", "function ", "callback ", "optimizer "
"""The path prefixes of these kinds of owner."""

_MAX_HELPERS = 1024
_MAX_DEPTH = 5
_MAX_MEMBERS = 64
_MAX_NESTING = 3
_SCALARS = {type(None), bool, int, float, str, bytes}
_LIGHTNING = ("lightning", "pytorch_lightning")
_SET_BY_TORCH = frozenset(vars(nn.Module())) - {"training"}
_SET_BY_FRAMEWORKS = {
    *("_hparams", "_hparams_initial", "_hparams_name", "trainer", "_compiled_call_impl"),
    *("setup", "log", "log_dict", "forward", "training_step", "validation_step"),  # when they are wrapped
    *("_is_fsdp_managed_module", "_fsdp_use_orig_params"),
}
# In these packages, private attributes hold values that public methods set, so they are saved like the user's.
_WITH_PRIVATE_STATE = ("torchmetrics", "peft", "stagewise", "torch", *_LIGHTNING, "lightning_fabric", "builtins", "abc")


@functools.cache
def lightning_base(kind: type, *names: str) -> type | None:
    """Return the Lightning base class with one of these names, if any, without importing Lightning."""
    return next((base for base in kind.__mro__ if base.__name__ in names and package_of(base) in _LIGHTNING), None)


@functools.cache
def _set_by_frameworks(kind: type) -> frozenset[str]:
    base = lightning_base(kind, "LightningModule", "LightningDataModule")
    if base is None and not issubclass(kind, nn.Module):
        return frozenset()
    return _SET_BY_TORCH.union(_SET_BY_FRAMEWORKS, vars(base()) if base else ()) - {"training"}


@functools.cache
def _libraries_among_bases(kind: type) -> frozenset[str]:
    return frozenset(package_of(base) for base in kind.__mro__ if not is_users(base)).difference(_WITH_PRIVATE_STATE)


def is_private_to_library(owner: Any, name: str, value: Any) -> bool:
    """Whether the attribute is internal to a library, such as a flag that records that hooks are installed.

    Numbers and tensors are still treated as state, except in transformers, where they are caches.
    """
    kind: Any = type(owner)
    if not name.startswith("_") or not (libraries := _libraries_among_bases(kind)):
        return False
    if "transformers" not in libraries and (type(value) in (int, float) or isinstance(value, torch.Tensor)):
        return False
    return not any(name in names_in(method) for method in methods_of(kind))


def fields_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, even for a dataclass with slots."""
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    fields: dict[str, Any] = vars(value)
    return fields


def _is_hparams(value: Any) -> bool:
    return isinstance(value, dict) and lightning_base(type(value), "AttributeDict") is not None


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def attributes_of(owner: Any) -> dict[str, Any]:
    """An owner's attributes by name, without those that Python, PyTorch or Lightning has set."""
    kind: Any = type(owner)
    if isinstance(owner, Globals):
        names = sorted(owner.names & owner.namespace.keys())
        return {name: owner.namespace[name] for name in names if not name.startswith("__")}
    if isinstance(owner, type):
        members = vars(owner).items()
        return {name: one for name, one in members if not (name.startswith("__") or hasattr(type(one), "__get__"))}
    if isinstance(owner, FunctionType):
        found = {name: value for name, value in vars(owner).items() if not name.startswith("__")}
        for name, cell in _cells(owner).items():
            with suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
        return {**found, "__defaults__": owner.__defaults__} if owner.__defaults__ else found
    if isinstance(owner, DictConfig):
        return {str(name): value for name, value in owner.items_ex(resolve=False)}
    if _is_hparams(owner):
        return dict(owner)
    if isinstance(owner, torch.optim.Optimizer):  # what the user's subclass keeps outside its state dict
        named = frozenset().union(*map(names_in, methods_of(kind))) - {"state", "param_groups", "defaults", "step"}
        return {name: value for name, value in vars(owner).items() if name in named}
    left_out = _set_by_frameworks(kind)
    fields = fields_of(owner).items()
    found = {name: value for name, value in fields if name not in left_out and not name.startswith("__composable_api")}
    if lightning_base(kind, "LightningModule", "LightningDataModule"):
        found["hparams"] = owner.hparams
    return found


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, bypassing the owner's own `__setattr__`."""
    if isinstance(owner, Globals):
        owner.namespace[name] = value
    elif isinstance(owner, FunctionType) and name in _cells(owner):
        _cells(owner)[name].cell_contents = value
    elif isinstance(owner, type):
        type.__setattr__(owner, name, value)
    elif isinstance(owner, DictConfig) or _is_hparams(owner):
        owner[name] = value
    else:
        is_hparams = name == "hparams" and lightning_base(type(owner), "LightningModule", "LightningDataModule")  # type: ignore[arg-type]
        object.__setattr__(owner, "_hparams" if is_hparams else name, value)


def remove_attribute(owner: Any, name: str) -> None:
    if isinstance(owner, Globals):
        del owner.namespace[name]
    elif isinstance(owner, FunctionType) and name in _cells(owner):
        del _cells(owner)[name].cell_contents
    elif isinstance(owner, DictConfig) or _is_hparams(owner):
        del owner[name]
    elif isinstance(owner, type):
        type.__delattr__(owner, name)
    else:
        object.__delattr__(owner, name)


def label_of(path: str, owner: Any) -> str:
    """Return the owner's name for messages."""
    if isinstance(owner, Globals):
        return path.removeprefix(GLOBALS)
    return str(owner.__name__ if isinstance(owner, type | FunctionType) else type(owner).__name__)


def is_shared(path: str) -> bool:
    """Whether the owner belongs to the whole process, and not to one model."""
    return path.startswith((GLOBALS, CLASS, FUNCTION))


def is_data(value: Any) -> bool:
    is_torchs = isinstance(value, data.Dataset | data.DataLoader | data.Sampler)
    return is_torchs or lightning_base(type(value), "LightningDataModule") is not None  # type: ignore[arg-type]


def members(name: str, value: Any, nesting: int = _MAX_NESTING) -> Iterator[tuple[str, Any]]:
    """Yield the value, and its contents if it is a short container, a partial function or a bound method."""
    if type(value) in _SCALARS:
        return
    yield name, value
    held: Any = ()
    if type(value) in (list, tuple, dict) and len(value) <= _MAX_MEMBERS:
        held = value
    elif isinstance(value, functools.partial):
        held = {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
        held = {"self": value.__self__}
    for key, item in children(held) if nesting else ():
        yield from members(f"{name}/{key}", item, nesting - 1)


@dataclasses.dataclass(frozen=True)
class Search:
    """How far to look for owners."""

    in_data: bool = False  # whether datasets, loaders and samplers are followed
    with_code: bool = True  # whether globals and classes are followed
    libraries: Collection[str] = LIBRARIES
    leave_out: Callable[[Any], bool] = lambda value: False

    def owners(self, roots: Mapping[str, Any], code: NamedCode | None = None) -> dict[str, Any]:
        """Return the roots and every owner they hold or refer to, by path, nearest first. Also fills in `code`."""
        found = {path: root for path, root in roots.items() if not self.leave_out(root)}
        seen, code = set(map(id, roots.values())), code or NamedCode(in_data=self.in_data)
        waiting = collections.deque((path, owner, 0) for path, owner in found.items())
        looked_at: dict[str, int] = {}  # for each Python module, how many of its globals were searched
        while waiting:
            path, owner, depth = waiting.popleft()
            if self.with_code:
                code.add(owner if isinstance(owner, type | FunctionType) else type(owner))
            for name, value in self._held_by(owner) if len(found) < len(roots) + _MAX_HELPERS else ():
                if id(value) not in seen and self.follows(value):
                    seen.add(id(value))
                    found[f"{path}/{name}"] = value
                    if depth < _MAX_DEPTH:
                        waiting.append((f"{path}/{name}", value, depth + 1))
            for path, owner in () if waiting else _owners_in(code):
                size = len(owner.names) if isinstance(owner, Globals) else 0
                if id(owner) not in seen or looked_at.get(path, size) != size:
                    seen.add(id(owner))
                    found[path], looked_at[path] = owner, size
                    waiting.append((path, owner, 0))
        return found

    def _held_by(self, owner: Any) -> Iterator[tuple[str, Any]]:
        held = attributes_of(owner)
        if isinstance(owner, nn.Module):
            held.update(owner._modules)
        for name, value in held.items():
            if type(value) not in _SCALARS and not is_private_to_library(owner, name, value):
                yield from members(name, value)

    def follows(self, value: Any) -> bool:
        """Whether the search descends into the object's attributes."""
        if self.leave_out(value):
            return False
        if isinstance(value, nn.Module | DictConfig | SimpleNamespace) or _is_hparams(value):
            return True
        if isinstance(value, FunctionType):
            return is_users(value)
        if is_data(value):
            return self.in_data
        if isinstance(value, type | ModuleType | enum.Enum | torch.optim.Optimizer | torch.Tensor | np.ndarray):
            return False
        kind: Any = type(value)
        is_of_library = package_of(kind) in self.libraries - {"argparse"} and not is_users(kind)  # type: ignore[operator]
        if is_of_library or isinstance(value, dict | list) or lightning_base(kind, "Callback", "Logger"):
            return False
        if not (hasattr(value, "__dict__") or dataclasses.is_dataclass(value)):
            return False
        is_scheduler = isinstance(fields_of(value).get("optimizer"), torch.optim.Optimizer)
        return not is_scheduler


def _owners_in(code: NamedCode) -> list[tuple[str, Any]]:
    functions = [one for one in code.functions if is_users(one) and attributes_of(one).keys() - {"__class__"}]
    return [
        *((GLOBALS + name, variables) for name, variables in code.globals.items()),
        *((f"{CLASS}{kind.__module__}:{kind.__qualname__}", kind) for kind in code.classes),
        *((f"{FUNCTION}{function.__module__}:{function.__qualname__}", function) for function in functions),
    ]


def as_owners(roots: Mapping[str, Any], search: Search) -> dict[str, Any]:
    """Turn arbitrary roots into owners, expanding modules into submodules and containers into their contents."""
    found = {}
    for path, value in (member for root in roots.items() for member in members(*root)):
        if isinstance(value, nn.Module):
            found.update(value.named_modules(prefix=path))
        elif search.follows(value) or lightning_base(type(value), "Callback"):  # type: ignore[arg-type]
            found[path] = value
    return found
