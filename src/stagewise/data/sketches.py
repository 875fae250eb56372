"""Compares samples from different machines, which may round otherwise and keep their files in other folders."""

import itertools
import math
import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Sketch = tuple[int, float, float]
"""A digest of a sample's integers and texts, a weighted sum of its floats, and their norm."""

_VALUES = 64  # of one tensor or list
_TOLERANCE = 1e-3
_WEIGHTS = [math.cos(number**2) for number in range(1021)]  # without a pattern, so that the order of values counts


def sketch_of(sample: Any) -> Sketch:
    exact: list[Any] = []
    floats: list[float] = []
    for values in _leaves(sample):
        if values and isinstance(values[0], float):
            floats += filter(math.isfinite, values)
        else:
            exact += values
    weighted = sum(map(operator.mul, floats, itertools.cycle(_WEIGHTS)))
    return zlib.crc32(repr(exact).encode(errors="replace")), float(weighted), math.hypot(*floats)


def are_alike(one: Sketch, other: Sketch) -> bool:
    return one == other or (one[0] == other[0] and math.dist(one[1:], other[1:]) <= _TOLERANCE * one[2])


def _leaves(value: Any) -> Iterator[list[Any]]:
    """Some values of each tensor, array, number and text in the sample."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_complex():
            flat = value.reshape(-1)
            yield (flat if len(flat) < _VALUES else flat[:: len(flat) // _VALUES + 1]).tolist()
    elif hasattr(value, "__array_interface__"):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            yield array.flat[:: array.size // _VALUES + 1].tolist()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key])
    elif isinstance(value, list | tuple):
        for item in value[:: len(value) // _VALUES + 1]:
            yield from _leaves(item)
    elif isinstance(value, str):
        yield [value.rpartition("/")[2] if value.startswith(("/", "file:")) else value]
    elif isinstance(value, bytes):
        yield [zlib.crc32(value)]
    elif isinstance(value, int | float):
        yield [value]
