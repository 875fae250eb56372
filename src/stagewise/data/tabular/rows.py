"""Presents any dataset's samples as columns, for blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.tabular.tables import Table
from stagewise.errors import StagewiseError, did_you_mean

WHOLE = "inputs"
"""The column name of inputs that are not a mapping."""


def _matrix(values: Sequence[Any]) -> NDArray[Any]:
    """Return one row per value, with NaN for None. The dtype is object if any value is text, and float otherwise."""
    if any(isinstance(value, str) for value in values):
        matrix = np.array([np.nan if value is None else value for value in values], dtype=object)
    else:
        matrix = np.array([np.nan if value is None else np.asarray(value) for value in values], dtype=np.float64)
    return matrix.reshape(len(values), -1)


class Samples:
    """Samples of (inputs, target), with the part of `Table`'s interface that blocks use."""

    def __init__(self, samples: Sequence[Any]) -> None:
        if not all(isinstance(sample, list | tuple) and len(sample) in (2, 3) for sample in samples[:1]):
            raise StagewiseError("blocks need samples of (inputs, target).")
        self.samples = samples
        first = samples[0][0]
        self.names = list(first) if isinstance(first, Mapping) else [WHOLE]
        self.shape = None if isinstance(first, Mapping) else tuple(np.shape(first))
        self.target_names = ["prediction"]
        self.kinds: dict[str, str] = {}

    def matrix(self, names: Sequence[str], kinds: Mapping[str, str]) -> NDArray[Any]:
        unknown = [name for name in names if name not in self.names]
        if unknown:
            raise StagewiseError(f'The samples have no column "{unknown[0]}".{did_you_mean(unknown[0], self.names)}')
        inputs = [sample[0] if self.shape is None else {WHOLE: sample[0]} for sample in self.samples]
        return np.hstack([_matrix([columns[name] for columns in inputs]) for name in names])

    def targets(self, kinds: Mapping[str, str]) -> NDArray[Any]:
        return _matrix([sample[1] for sample in self.samples])

    def describe_text(self, names: Sequence[str]) -> str:
        return ""


Rows = Table | Samples
