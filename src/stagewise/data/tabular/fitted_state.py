"""What `fit` has left in an object, as JSON."""

import math
from typing import Any

import numpy as np

from stagewise.errors import StagewiseError


def to_json(value: Any, where: str) -> Any:
    """The value as plain JSON. All but lists and simple values become a dict whose first key names their kind."""
    if isinstance(value, np.generic):
        return {"scalar": to_json(value.item(), where), "dtype": value.dtype.str}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufUO":
        return {"array": to_json(value.ravel().tolist(), where), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.dtype):
        return {"dtype": value.str}
    if isinstance(value, list):
        return [to_json(item, where) for item in value]
    if isinstance(value, dict):
        return {"dict": [[to_json(key, where), to_json(item, where)] for key, item in value.items()]}
    if isinstance(value, tuple | set):
        return {"tuple" if isinstance(value, tuple) else "set": to_json(list(value), where)}
    raise StagewiseError(
        f"{where} is a {type(value).__name__}, which cannot be stored without pickle. "
        "A step may keep numbers, text, arrays, and lists and dicts of them."
    )


def from_json(value: Any) -> Any:
    """Undo `to_json`."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = next(iter(value))
    inner = from_json(value[kind])
    if kind == "array":
        array = np.empty(len(inner), dtype=value["dtype"])
        array[:] = inner
        return array.reshape(value["shape"])
    if kind == "scalar":
        return np.dtype(value["dtype"]).type(inner)
    makers: dict[str, Any] = {"float": float, "dtype": np.dtype, "dict": dict, "tuple": tuple, "set": set}
    return makers[kind](inner)
