"""Targets for `data` that put several datasets, or weighted samples, into one split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

MODES = ("max_size_cycle", "min_size", "max_size")


@dataclass
class Mix:
    """Batches that draw their samples from several datasets, in proportion to `weights`."""

    datasets: Mapping[str, Any] | Sequence[Any]
    weights: Mapping[str, float] | Sequence[float]
    samples_per_epoch: int | None = None


@dataclass
class Combine:
    """In training, each step takes a batch from every dataset. In evaluation, the datasets run one after another."""

    datasets: Mapping[str, Any] | Sequence[Any]
    mode: Literal["max_size_cycle", "min_size", "max_size"] = "max_size_cycle"


@dataclass
class Weighted:
    """Samples drawn with replacement. `weights` has one weight per sample, or names the attribute that has them."""

    dataset: Any
    weights: str | Sequence[float]
    samples_per_epoch: int | None = None
