"""The values that attributes may hold to be saved: how to tell that one has changed, store it and bring it back."""

import collections
import dataclasses
import enum
import hashlib
import itertools
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from stagewise.checkpoints.state_dicts import weights_digest
from stagewise.errors import StagewiseError
from stagewise.provenance.watching import is_installed

MAX_ELEMENTS = 1 << 26
"""Of the tensors and arrays in one attribute."""
_SMALL_ELEMENTS = 1 << 20  # larger tensors get a quicker checksum
_SAMPLED = 64
_KIND = "__attribute__"
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size)
_SEQUENCES = (list, tuple, collections.deque)
_SETS = (set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)

_CONTAINERS = (*_SEQUENCES, *_SETS, *_MAPPINGS)
_WRAPPERS = (collections.ChainMap, collections.UserDict, collections.UserList, SimpleNamespace)
_FACTORIES = {factory.__name__: factory for factory in (int, float, bool, str, list, dict, set)}


@dataclass(frozen=True)
class Stamp:
    """Stands for a value: its text is equal for equal values."""

    text: str
    can_be_saved: bool


class _Unsaveable(Exception):
    """A value is too large, or holds an object that cannot be made again."""


@dataclass
class _Budget:
    """What is left of the limits for one value."""

    items: int
    elements: int

    def spend(self, value: Any) -> None:
        kind = type(value)
        self.items -= 1
        if kind is torch.Tensor:
            self.elements -= value.numel()
        elif kind is np.ndarray:
            self.elements -= value.size
        if self.items < 0 or self.elements < 0 or (kind in _CONTAINERS and len(value) > self.items):
            raise _Unsaveable


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, also those of a dataclass with slots."""
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    fields: dict[str, Any] = vars(value)
    return fields


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _imported_class(name: str) -> Any:
    """The class of that name, if it is in use already. Nothing is imported for a checkpoint."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _is_record(kind: Any) -> bool:
    """Whether an instance is its class and its fields, and the class can be found again."""
    if not isinstance(kind, type) or _imported_class(_class_name(kind)) is not kind:
        return False
    if kind in _WRAPPERS or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    bases = kind.__mro__[:-1]  # without `object`
    return bool(bases) and all(_is_users_own(base) and "__slots__" not in vars(base) for base in bases)


def _is_users_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(file, str) and not is_installed(file) and not kind.__module__.startswith("stagewise.")


def _record_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, enum.Enum):
        return {"name": value.name}
    return value._asdict() if isinstance(value, tuple) else fields_of(value)  # type: ignore[attr-defined]


class PlainValues:
    """Stamps, packs and unpacks the attributes of some objects."""

    def __init__(self, objects: Mapping[str, Any], max_items: int) -> None:
        """`objects` holds those objects by path. Within a value, each stands as its path."""
        self.objects = objects
        self.max_items = max_items
        self.paths = {id(value): path for path, value in objects.items()}

    def stamp(self, value: Any) -> Stamp:
        try:
            leaves = list(self._leaves(value, _Budget(self.max_items, MAX_ELEMENTS)))
        except (_Unsaveable, RecursionError):
            return Stamp(_sketch(value), can_be_saved=False)
        text = " ".join(map(_leaf_text, leaves))
        return Stamp(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16], can_be_saved=True)

    def _leaves(self, value: Any, budget: _Budget) -> Iterator[Any]:
        """The plain values within a value, with the lengths of its containers."""
        kind = type(value)
        budget.spend(value)
        if id(value) in self.paths:
            yield self.paths[id(value)]
        elif kind in _CONTAINERS:
            yield len(value)
            for item in _in_fixed_order(value):
                yield from self._leaves(item, budget)
            if kind in _MAPPINGS and not all(map(_is_plain_key, value)):
                raise _Unsaveable
        elif (
            kind in _SCALARS
            or isinstance(value, np.number | np.bool_ | PurePath)
            or (kind is torch.Tensor and not value.is_meta)
            or (kind is np.ndarray and value.dtype.kind in "biuf")
        ):
            yield value
        elif _is_record(kind):
            yield kind.__name__
            yield from self._leaves(_record_fields(value), budget)
        else:
            raise _Unsaveable

    def packed(self, value: Any) -> Any:
        """A copy that a checkpoint can hold, of a value whose stamp says that it can be saved."""
        kind = type(value)
        if id(value) in self.paths:
            return {_KIND: "object", "path": self.paths[id(value)]}
        if kind in (list, tuple):
            return kind(map(self.packed, value))
        if kind is dict:
            return {key: self.packed(item) for key, item in value.items()}
        if kind in _MAPPINGS:
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {_KIND: kind.__name__, "items": self.packed(dict(value)), "factory": factory}
        if kind in (collections.deque, *_SETS):
            return {_KIND: kind.__name__, "items": self.packed(list(value)), "maxlen": getattr(value, "maxlen", None)}
        if kind is torch.Tensor:
            return value.detach().to("cpu", copy=True)
        if kind is np.ndarray:
            return value.copy()
        if kind in _SCALARS or not _is_record(kind):
            return value
        return {_KIND: "record", "class": _class_name(kind), "items": self.packed(_record_fields(value))}

    def unpacked(self, stored: Any, device: torch.device | str, like: Any = None) -> Any:
        """`like` is the value that the code has built in its place, which may have a factory that no file can hold."""
        if isinstance(stored, torch.Tensor):
            return stored.to(device, copy=True)
        if type(stored) in (list, tuple):
            return type(stored)(self.unpacked(item, device) for item in stored)
        if type(stored) is not dict:
            return stored
        if _KIND not in stored:
            built = _entries_of(like)
            fresh = getattr(like, "default_factory", None) or (lambda: None)
            return {key: self.unpacked(item, device, built.get(key, fresh())) for key, item in stored.items()}
        kind = stored[_KIND]
        if kind == "object":
            return self.objects.get(stored["path"], like)
        items = self.unpacked(stored["items"], device, None if isinstance(like, tuple | enum.Enum) else like)
        if kind == "record":
            return _record(stored["class"], items)
        if kind == "deque":
            return collections.deque(items, stored["maxlen"])
        if kind == "defaultdict":
            return collections.defaultdict(_factory(stored["factory"], like), items)
        return next(known for known in (*_SETS, *_MAPPINGS) if known.__name__ == kind)(items)

    def is_on_device(self, value: Any) -> bool:
        leaves = self._leaves(value, _Budget(self.max_items, MAX_ELEMENTS))
        return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in leaves)


def _in_fixed_order(container: Any) -> Iterable[Any]:
    if type(container) in _SETS:
        return sorted(container, key=repr)
    items: Iterable[Any] = container.items() if type(container) in _MAPPINGS else container
    return items


def _entries_of(value: Any) -> dict[Any, Any]:
    """A dict's items or a record's fields; nothing for any other value."""
    if isinstance(value, dict):
        return value
    return fields_of(value) if _is_record(type(value)) else {}


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in (type(None), bool, int, float, str, bytes) or isinstance(key, np.number)


def _factory(name: str | None, like: Any) -> Any:
    factory = getattr(like, "default_factory", None) or _FACTORIES.get(name or "")
    if name and factory is None:
        raise StagewiseError(f"a defaultdict with the factory {name} cannot be made again")
    return factory


def _record(name: str, fields: dict[str, Any]) -> Any:
    kind = _imported_class(name)
    if not _is_record(kind):
        raise StagewiseError(f"its class, {name}, is not imported")
    if issubclass(kind, enum.Enum):
        return kind[fields["name"]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record


def _leaf_text(leaf: Any) -> str:
    """A text that is equal for equal leaves. Checkpoints store stamps, so that of a small value must stay as it is."""
    if isinstance(leaf, torch.Tensor):
        if leaf.numel() <= _SMALL_ELEMENTS or leaf.layout != torch.strided:
            return weights_digest({"": leaf})
        return str(zlib.crc32(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data))
    if isinstance(leaf, np.ndarray):
        return repr(leaf.tobytes()) if leaf.size <= _SMALL_ELEMENTS else str(zlib.crc32(leaf.tobytes()))
    return repr(leaf)


def _sketch(value: Any, depth: int = 3) -> str:
    """Stand for a value that cannot be saved: by its identity, and enough contents to notice a change in place."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)[:200]
    parts: list[Any] = [id(value)]
    if kind is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_inference()):
        flat = value.detach().reshape(-1) if value.is_contiguous() else value.detach()[..., :0]
        parts += [value._version, _leaf_text(flat[:: flat.numel() // _SMALL_ELEMENTS + 1])]  # noqa: SLF001
    elif kind is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        parts.append(zlib.crc32(value.flat[:: value.size // _SMALL_ELEMENTS + 1].tobytes()))
    elif isinstance(value, _CONTAINERS):
        parts.append(len(value))
        if depth:
            sampled = list(itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLED))
            if isinstance(value, list):
                sampled += value[-_SAMPLED:]
            parts += [_sketch(item, depth - 1) for item in sampled]
    return str(parts)
