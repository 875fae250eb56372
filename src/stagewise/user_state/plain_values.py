"""Compares, packs and unpacks the attribute values that can be saved in a checkpoint."""

import collections
import copy
import dataclasses
import enum
import hashlib
import itertools
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from stagewise.checkpoints.state_dicts import weights_digest
from stagewise.errors import StagewiseError
from stagewise.user_state import generators
from stagewise.user_state.owners import attributes_of, fields_of
from stagewise.user_state.user_code import is_users, package_of

MAX_ELEMENTS = 1 << 26
"""The most tensor and array elements that one attribute may hold."""
WITH_STATE_DICT = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler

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
    """Identifies a value: equal values have equal `text`."""

    text: str
    can_be_saved: bool


class _Unsaveable(Exception):
    """A value is too large, or holds an object that cannot be rebuilt."""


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


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _imported_class(name: str) -> Any:
    """Return the class of that name if it is already imported. A checkpoint never triggers an import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _is_record(kind: Any) -> bool:
    """Whether instances can be rebuilt from their class and fields alone, and the class can be found by name."""
    if not isinstance(kind, type) or _imported_class(_class_name(kind)) is not kind:
        return False
    if kind in _WRAPPERS or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    bases = kind.__mro__[:-1]  # without `object`
    return bool(bases) and all(is_users(base) and "__slots__" not in vars(base) for base in bases)


def _record_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, enum.Enum):
        return {"name": value.name}
    return value._asdict() if isinstance(value, tuple) else fields_of(value)  # type: ignore[attr-defined]


class PlainValues:
    """Stamps, packs and unpacks the attributes of some objects."""

    def __init__(self, objects: Mapping[str, Any], max_items: int) -> None:
        """`objects` holds those objects by path. A value that refers to one of them is stored with its path instead."""
        self.objects = objects
        self.max_items = max_items
        self.paths = {id(value): path for path, value in objects.items()}
        self.marks_host = False
        self.from_cpu = False  # whether the values to unpack were saved by a run on the CPU

    def stamp(self, value: Any) -> Stamp:
        try:
            leaves = list(self._leaves(value, _Budget(self.max_items, MAX_ELEMENTS)))
        except (_Unsaveable, RecursionError):
            return Stamp(_sketch(value), can_be_saved=False)
        text = " ".join(map(_leaf_text, leaves))
        return Stamp(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16], can_be_saved=True)

    def _leaves(self, value: Any, budget: _Budget) -> Iterator[Any]:
        """Yield the plain values within a value, and the lengths of its containers."""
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
        elif generators.is_generator(value):
            yield generators.state_of(value)
        elif isinstance(value, WITH_STATE_DICT):
            yield from self._leaves(value.state_dict(), budget)
        elif _function_name(value):
            yield _function_name(value)
        elif isinstance(value, nn.Module):  # no size limit, as it may be a copy of the model
            yield kind.__name__
            yield from (tensor for tensor in value.state_dict().values() if _is_dense(tensor))
        elif _is_record(kind):
            yield kind.__name__
            yield from self._leaves(_record_fields(value), budget)
        else:
            raise _Unsaveable

    def packed_with_devices(self, value: Any) -> tuple[Any, bool]:
        """Return the packed value, and whether any of it is on a GPU. If so, its CPU parts are marked."""
        leaves = self._leaves(value, _Budget(self.max_items, MAX_ELEMENTS))
        is_on_device = any(isinstance(leaf, torch.Tensor | torch.device) and not _is_on_host(leaf) for leaf in leaves)
        self.marks_host = is_on_device
        try:
            return self.packed(value), is_on_device
        finally:
            self.marks_host = False

    def packed(self, value: Any) -> Any:
        """Return a copy that a checkpoint can hold. The value's stamp must have `can_be_saved`."""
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
        if kind in (torch.Tensor, torch.device):
            stored = value.detach().to("cpu", copy=True) if kind is torch.Tensor else value
            return {_KIND: "on host", "items": stored} if self.marks_host and _is_on_host(value) else stored
        if kind is np.ndarray:
            return value.copy()
        if generators.is_generator(value):
            return {_KIND: "generator", "class": generators.kind_of(value), "state": generators.state_of(value)}
        if isinstance(value, nn.Module):
            weights = {key: one.data.to("cpu", copy=True) for key, one in value.state_dict().items() if _is_dense(one)}
            frozen = [name for name, parameter in value.named_parameters() if not parameter.requires_grad]
            in_eval = [name for name, part in value.named_modules() if not part.training]
            looks = {"class": _class_name(kind), "frozen": frozen, "in_eval": in_eval}
            return {_KIND: "module", "layout": self._layout(value), "weights": weights, **looks}
        if isinstance(value, WITH_STATE_DICT):
            return {_KIND: "state dict", "items": self.packed(value.state_dict())}
        if name := _function_name(value):
            return {_KIND: "function", "name": name}
        if kind is np.float64:  # which a checkpoint would hold as a float
            return {_KIND: "float64", "items": float(value)}
        if kind in _SCALARS or not _is_record(kind):
            return value
        return {_KIND: "record", "class": _class_name(kind), "items": self.packed(_record_fields(value))}

    def _layout(self, module: nn.Module) -> dict[str, Any] | None:
        """Describe how to rebuild a module without its constructor. None if it has hooks or unsaveable attributes."""
        attributes = {name: value for name, value in attributes_of(module).items() if name != "hparams"}
        parts = {name: self._layout(part) for name, part in module.named_children()}
        is_plain = _imported_class(_class_name(type(module))) is type(module) and not module._non_persistent_buffers_set
        if not is_plain or module._forward_pre_hooks or module._forward_hooks or None in parts.values():
            return None
        if len(parts) < len(module._modules) or not self.stamp(attributes).can_be_saved:
            return None
        return {
            "class": _class_name(type(module)),
            "attributes": self.packed(attributes),
            "parameters": {
                name: None if one is None else one.requires_grad for name, one in module._parameters.items()
            },
            "buffers": list(module._buffers),
            "parts": parts,
        }

    def _module(self, stored: dict[str, Any], device: torch.device | str, like: Any) -> nn.Module:
        """Restore a module: into `like` if it fits, else from its layout, else as a copy of a matching module."""
        if isinstance(like, nn.Module) and stored["weights"].keys() <= like.state_dict().keys():
            like.load_state_dict(stored["weights"], strict=False)
            return like
        if stored["layout"] is not None:
            return self._built(stored["layout"], self.unpacked(stored["weights"], device), "")
        shapes = {key: weight.shape for key, weight in stored["weights"].items()}
        for original in self.objects.values():
            is_alike = isinstance(original, nn.Module) and _class_name(type(original)) == stored["class"]
            if is_alike and shapes == {key: one.shape for key, one in original.state_dict().items() if _is_dense(one)}:
                return _copy_of(original, stored)
        raise StagewiseError("it is a module that only its constructor can make")

    def _built(self, layout: dict[str, Any], weights: dict[str, torch.Tensor], prefix: str) -> nn.Module:
        kind = _imported_class(layout["class"])
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise StagewiseError(f"its class, {layout['class']}, is not imported")
        module: nn.Module = object.__new__(kind)
        nn.Module.__init__(module)
        vars(module).update(self.unpacked(layout["attributes"], "cpu"))
        for name, trains in layout["parameters"].items():
            module._parameters[name] = None if trains is None else nn.Parameter(weights[prefix + name], trains)
        module._buffers.update({name: weights.get(prefix + name) for name in layout["buffers"]})
        for name, part in layout["parts"].items():
            module._modules[name] = self._built(part, weights, f"{prefix}{name}.")
        return module

    def unpacked(self, stored: Any, device: torch.device | str, like: Any = None) -> Any:
        """Undo `packed`. `like` is the attribute's current value, for what no file can hold, such as a factory."""
        if isinstance(stored, torch.Tensor):
            stays = self.from_cpu and isinstance(like, torch.Tensor) and like.is_cpu
            return stored.to("cpu" if stays else device, copy=True)
        if isinstance(stored, torch.device) and stored.type != "meta":
            return torch.device(device)
        if type(stored) in (list, tuple):
            built_items = itertools.chain(like if type(like) is type(stored) else (), itertools.repeat(None))
            return type(stored)(
                self.unpacked(item, device, one) for item, one in zip(stored, built_items, strict=False)
            )
        if type(stored) is not dict:
            return stored
        if _KIND not in stored:
            built = _entries_of(like)
            fresh = getattr(like, "default_factory", None) or (lambda: None)
            return {key: self.unpacked(item, device, built.get(key, fresh())) for key, item in stored.items()}
        kind = stored[_KIND]
        if kind == "on host":
            return stored["items"].clone() if isinstance(stored["items"], torch.Tensor) else stored["items"]
        if kind == "object":
            return self.objects.get(stored["path"], like)
        if kind == "module":
            return self._module(stored, device, like)
        if kind == "function":
            return _function(stored["name"])
        if kind == "float64":
            return np.float64(stored["items"])
        if kind == "state dict":
            if not isinstance(like, WITH_STATE_DICT):
                raise StagewiseError("it is an optimizer or a scheduler that the code has not built")
            like.load_state_dict(self.unpacked(stored["items"], "cpu"))
            return like
        if kind == "generator":
            is_alike = generators.is_generator(like) and generators.kind_of(like) == stored["class"]
            if not is_alike and generators.is_generator(like):
                return like  # it is on a different device now, whose random numbers differ anyway
            generator = like if is_alike else generators.new_generator(stored["class"])
            generators.set_state(generator, stored["state"])
            return generator
        items = self.unpacked(stored["items"], device, None if isinstance(like, tuple | enum.Enum) else like)
        if kind == "record":
            return _record(stored["class"], items)
        if kind == "deque":
            return collections.deque(items, stored["maxlen"])
        if kind == "defaultdict":
            return collections.defaultdict(_factory(stored["factory"], like), items)
        return next(known for known in (*_SETS, *_MAPPINGS) if known.__name__ == kind)(items)


def _is_on_host(value: torch.Tensor | torch.device) -> bool:
    return (value.device if isinstance(value, torch.Tensor) else value).type in ("cpu", "meta")


def _copy_of(original: nn.Module, stored: dict[str, Any]) -> nn.Module:
    module = copy.deepcopy(original)
    module.load_state_dict(stored["weights"], strict=False)
    for name, parameter in module.named_parameters():
        parameter.requires_grad = name not in stored["frozen"]
    for name, part in module.named_modules():
        part.training = name not in stored["in_eval"]
    return module


def _function_name(value: Any) -> str | None:
    """Return a name for a user's function or a tensor function. For safety, a checkpoint may name no others."""
    if not isinstance(value, FunctionType | BuiltinFunctionType):
        return None
    own_name = value.__name__
    if not own_name.startswith("_") and id(vars(functional).get(own_name)) == id(value):
        return f"{functional.__name__}:{own_name}"
    if value.__name__ in ("relu", "sigmoid", "tanh") and vars(torch)[value.__name__] is value:
        return f"torch:{value.__name__}"
    name = f"{value.__module__}:{value.__qualname__}"
    return name if isinstance(value, FunctionType) and is_users(value) and _imported_class(name) is value else None


def _function(name: str) -> Any:
    function = _imported_class(name)
    if _function_name(function) != name:
        raise StagewiseError(f"its function, {name}, is not imported")
    return function


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value.data) is torch.Tensor and not value.is_meta


def holds_module(stored: Any) -> bool:
    if isinstance(stored, dict):
        return stored.get(_KIND) == "module" or any(map(holds_module, stored.values()))
    return isinstance(stored, list | tuple) and any(map(holds_module, stored))


def _in_fixed_order(container: Any) -> Iterable[Any]:
    if type(container) in _SETS:
        return sorted(container, key=repr)
    items: Iterable[Any] = container.items() if type(container) in _MAPPINGS else container
    return items


def _entries_of(value: Any) -> dict[Any, Any]:
    """Return a dict's items or a record's fields, or an empty dict for any other value."""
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
    """Return a text that is equal for equal leaves. Checkpoints store stamps, so do not change it for small values."""
    if isinstance(leaf, torch.Tensor):
        if leaf.numel() <= _SMALL_ELEMENTS or leaf.layout != torch.strided:
            return weights_digest({"": leaf})
        return str(zlib.crc32(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data))
    if isinstance(leaf, np.ndarray):
        return repr(leaf.tobytes()) if leaf.size <= _SMALL_ELEMENTS else str(zlib.crc32(leaf.tobytes()))
    return repr(leaf)


def _sketch(value: Any, depth: int = 3) -> str:
    """Summarize an unsaveable value by its identity, and enough of its contents to detect an in-place change."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)[:200]
    parts: list[Any] = [id(value)]
    if kind is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_inference()):
        flat = value.detach().reshape(-1) if value.is_contiguous() else value.detach()[..., :0]
        parts += [value._version, _leaf_text(flat[:: flat.numel() // _SMALL_ELEMENTS + 1])]
    elif kind is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        parts.append(zlib.crc32(value.flat[:: value.size // _SMALL_ELEMENTS + 1].tobytes()))
    elif package_of(kind) == "pandas" and hasattr(value, "tail"):
        parts += [value.shape, value.tail(_SAMPLED).to_csv()]
    elif isinstance(value, _CONTAINERS):
        parts.append(len(value))
        if depth:
            sampled = list(itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLED))
            if isinstance(value, list):
                sampled += value[-_SAMPLED:]
            parts += [_sketch(item, depth - 1) for item in sampled]
    return str(parts)
