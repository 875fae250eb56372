"""Turns training state into what `torch.load(weights_only=True)` accepts, and back."""

import argparse
import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig

from stagewise import secret_values
from stagewise.errors import StagewiseError

_TAG = "__stagewise__"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}
_DECODERS: dict[str, Callable[..., Any]] = {
    "array": lambda data, dtype, shape: np.frombuffer(data.numpy().tobytes(), dtype).reshape(shape).copy(),
    "scalar": lambda array: array[()],
    "deque": deque,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "set": set,
    "path": Path,
    "range": range,
    "integer": lambda digits: int(digits, 16),
    "timedelta": timedelta,
    "namespace": lambda items: argparse.Namespace(**items),
}


class NotPortable(StagewiseError):
    """A value that could only be restored by running code."""


def _tagged(kind: str, *arguments: Any) -> dict[str, Any]:
    """Return a placeholder for the value that `_DECODERS[kind]` rebuilds from the arguments."""
    return {_TAG: kind, "arguments": list(arguments)}


def encode(value: Any, where: str = "") -> Any:
    """Return a copy that shares the value's tensors. Raise NotPortable for an unsupported type."""
    if type(value) is int and value.bit_length() > 2000:
        return _tagged("integer", hex(value))
    if type(value) is str:
        return secret_values.conceal(value)
    if isinstance(value, torch.Tensor) or type(value) in _PLAIN:
        return value
    if isinstance(value, np.float64):
        return float(value)
    if isinstance(value, np.generic):
        return _tagged("scalar", encode(np.asarray(value), where))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.names is None:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return _tagged("array", data, value.dtype.str, list(value.shape))
    if isinstance(value, Mapping):
        return _encode_mapping(value, where)
    if isinstance(value, list | ListConfig | tuple | deque | set | frozenset):
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, deque):
            return _tagged("deque", items, value.maxlen)
        if isinstance(value, set | frozenset):
            return _tagged("set", items)
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, PurePath):
        return _tagged("path", encode(str(value)))
    if isinstance(value, range):
        return _tagged("range", value.start, value.stop, value.step)
    if isinstance(value, timedelta):
        return _tagged("timedelta", value.days, value.seconds, value.microseconds)
    if isinstance(value, argparse.Namespace):
        return _tagged("namespace", encode(vars(value), where))
    raise NotPortable(
        f"{where} is a {type(value).__module__}.{type(value).__qualname__}, which cannot go into a "
        "checkpoint: reading it back would run code. Save numbers, text, tensors, arrays, lists and dicts."
    )


def _encode_mapping(mapping: Mapping[Any, Any], where: str) -> Any:
    items = {_plain_key(key, where): encode(item, f"{where}[{key!r}]") for key, item in mapping.items()}
    if isinstance(mapping, Counter):
        return Counter(items)
    if isinstance(mapping, defaultdict) and mapping.default_factory in _FACTORIES.values():
        return _tagged("defaultdict", mapping.default_factory.__name__, items)  # type: ignore[union-attr]
    return _with_metadata_of(mapping, items)


def _plain_key(key: Any, where: str) -> Any:
    if isinstance(key, np.generic):
        return key.item()
    if isinstance(plain := encode(key, f"a key of {where}"), dict):
        raise NotPortable(f"{where} has the key {key!r}, which cannot go into a checkpoint. Use text or numbers.")
    return plain


def _with_metadata_of(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Keep the `_metadata` attribute that PyTorch sets on a state dict."""
    if not isinstance(mapping, OrderedDict):
        return items
    ordered = OrderedDict(items)
    vars(ordered).update(vars(mapping))
    return ordered


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if isinstance(value, dict) and not isinstance(value, Counter):
        if _TAG in value:
            return _DECODERS[value[_TAG]](*decode(value["arguments"]))
        return _with_metadata_of(value, {key: decode(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(decode(item) for item in value)
    if type(value) is str and secret_values.are_in_use():
        return secret_values.reveal(value, only_named=True)
    return value


def encode_hyperparameters(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the hyperparameters that plain Lightning can pass to the class again, and the names of the rest."""
    kept, left_out = {}, []
    for name, value in arguments.items():
        try:
            kept[name] = _hyperparameter(value)
        except NotPortable:
            left_out.append(name)
    return kept, left_out


def _hyperparameter(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        return _with_attributes(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_attributes({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, DictConfig):
        return _with_attributes(value)
    if isinstance(value, Mapping):
        return {_plain_key(key, ""): _hyperparameter(item) for key, item in value.items()}
    if isinstance(value, list | ListConfig | tuple):
        items = [_hyperparameter(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, np.ndarray | np.generic):
        return _hyperparameter(value.tolist())
    if type(value) is str or isinstance(value, PurePath):
        return secret_values.hide(str(value))
    if isinstance(value, enum.Enum):
        return _hyperparameter(value.value)
    if isinstance(plain := encode(value), dict):
        raise NotPortable
    return plain


def _with_attributes(mapping: Mapping[Any, Any]) -> OrderedDict[Any, Any]:
    """Support both `cfg.lr` and `cfg["lr"]`. Only an OrderedDict keeps its attributes under `weights_only`."""
    ordered = OrderedDict((key, _hyperparameter(item)) for key, item in mapping.items())
    vars(ordered).update(
        (key, item) for key, item in ordered.items() if isinstance(key, str) and not hasattr(ordered, key)
    )
    return ordered
