"""Preprocessing steps for categories and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from stagewise.errors import StagewiseError


def _known(column: NDArray[Any]) -> list[Any]:
    """Return the column's distinct values, except NaN (the only value that differs from itself)."""
    return sorted({value for value in column.tolist() if value == value})


def _positions(column: NDArray[Any], known: list[Any]) -> NDArray[np.int64]:
    """Return each value's index in `known`, or -1 for a missing or unseen value."""
    positions = {value: position for position, value in enumerate(known)}
    return np.array([positions.get(value, -1) for value in column.tolist()], dtype=np.int64)


class Categories:
    """Encodes categories as integers from 1, for an embedding. A missing or unseen value becomes 0."""

    def fit(self, values: NDArray[Any]) -> "Categories":
        self.categories_ = [_known(column) for column in values.T]
        self.sizes_ = [len(known) + 1 for known in self.categories_]
        return self

    def transform(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.stack([_positions(*pair) + 1 for pair in zip(values.T, self.categories_, strict=True)], axis=1)


class OneHot:
    """Encodes each category as a column. A missing or unseen value becomes all zeros."""

    def fit(self, values: NDArray[Any]) -> "OneHot":
        self.categories_ = [_known(column) for column in values.T]
        return self

    def transform(self, values: NDArray[Any]) -> NDArray[Any]:
        pairs = zip(values.T, self.categories_, strict=True)
        flags = [_positions(column, known)[:, None] == np.arange(len(known)) for column, known in pairs]
        return np.hstack(flags).astype(np.float64)


class Labels:
    """Encodes a single target column as class indices."""

    def fit(self, values: NDArray[Any]) -> "Labels":
        if values.shape[1] != 1:
            raise StagewiseError(f"Labels takes a target of one column, not {values.shape[1]}.")
        self.classes_ = _known(values[:, 0])
        return self

    def transform(self, values: NDArray[Any]) -> NDArray[np.int64]:
        numbers = _positions(values[:, 0], self.classes_)
        unseen = values[numbers < 0, 0]
        if len(unseen):
            raise StagewiseError(
                f'The label "{unseen[0]}" is not in the training split, so the model cannot be scored on it.'
            )
        return numbers

    def inverse_transform(self, numbers: NDArray[np.int64]) -> NDArray[Any]:
        return np.array(self.classes_, dtype=object)[numbers]


class Embeddings(nn.Module):
    """Embeds each column from `Categories` as a vector of `size`, and concatenates them. Index 0 gives zeros."""

    def __init__(self, categories: Sequence[int], size: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, size, padding_idx=0) for count in categories)

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        return torch.cat([table(numbers[:, column]) for column, table in enumerate(self.tables)], dim=1)
