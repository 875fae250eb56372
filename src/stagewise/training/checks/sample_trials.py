"""Tests on a few samples whether a step's loss is a sum over samples, so that dividing the batch cannot matter.

There are two comparisons. First, halves of two batches are swapped under one seed: each sample keeps its position and
so its random numbers, and the total loss must not change. Second, a batch's loss must equal that of its two halves.
"""

import copy
import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from stagewise.config.schema.settings import Trainer
from stagewise.data.loading.training_data import TrainingData
from stagewise.nested import tree_leaves
from stagewise.training.losses.reductions import Term

_SEEDS = 4
_SPREADS_ALLOWED = 2
_SMALLEST_LOSS = 0.01  # a loss near zero is a difference of larger numbers, and has their rounding error


@dataclass(frozen=True)
class Total:
    """A term of the loss, multiplied by the number of items that it averages."""

    value: float
    items: float
    epsilon: float  # of its dtype

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value)


class Rounding(NamedTuple):
    """The relative differences that each of the two comparisons allows."""

    of_swap: float
    of_halves: float


def rounding_of(settings: Trainer) -> Rounding:
    is_low_precision = "16" in settings.precision or settings.matmul_precision != "highest"
    return Rounding(2e-3, 2e-2) if is_low_precision else Rounding(2e-6, 1e-4)


Totals = dict[str, Total]
Measure = Callable[[Any, int, int], Totals]
"""Computes the totals from a batch, its number of samples and a seed."""


def totals_of(terms: Mapping[str, Term], samples: int) -> Totals:
    totals = {}
    for name, term in terms.items():
        items = 1 if term.reduction.is_sum else term.reduction.count(samples)
        totals[name] = Total(
            float(term.value.detach()) * items if items else 0, items, torch.finfo(term.value.dtype).eps
        )
    return totals


class _NoRows(Exception):
    """A batch does not have one row per sample, as when documents are packed."""


@dataclass(frozen=True)
class TrialBatches:
    """Batches made from four groups of samples, a to d."""

    size: int  # of a group
    groups: list[Any]  # a, b, c and d, each collated by itself
    pairs: list[Any]  # ab, cd, ad and cb
    halves: list[tuple[Any, Any, Any]]  # for each seed: ab, a and b, each collated by itself
    is_mixed_in_collating: bool = False

    @classmethod
    def load(cls, data: TrainingData, size: int) -> Self | None:
        a, b, c, d = (list(range(size * group, size * (group + 1))) for group in range(4))
        pairs = [a + b, c + d, a + d, c + b]
        wanted = [(samples, 0) for samples in (a + b + c + d, *pairs, a, b, c, d)]
        wanted += [(samples, seed) for seed in range(_SEEDS) for samples in (a + b, a, b)]
        if (loaded := data.trial_batches(wanted)) is None:
            return None
        whole, collated, groups, rest = loaded[0], loaded[1:5], loaded[5:9], loaded[9:]
        halves = list(zip(rest[::3], rest[1::3], rest[2::3], strict=True))
        if _numbers_its_rows(whole, 4 * size) and _numbers_its_rows(collated[1], 2 * size):
            return cls(size, groups, collated, halves)  # cut from `whole`, such labels would be out of range
        try:  # rows cut from one batch have the same padding, and so get the same random numbers
            rows = [_rows(whole, collated[0], pair, 4 * size, 2 * size) for pair in pairs]
            of_a = [_rows(collated[number], groups[0], a, 2 * size, size) for number in (0, 2)]
        except _NoRows:
            return cls(size, groups, collated, halves)
        return cls(size, groups, rows, halves, is_mixed_in_collating=_values_differ(*of_a))

    @classmethod
    def of_groups(cls, size: int, groups: list[Any], join: Callable[[list[Any]], Any]) -> Self:
        a, b, c, d = groups
        pairs = [join(two) for two in ([a, b], [c, d], [a, d], [c, b])]
        return cls(size, groups, pairs, [(pairs[0], a, b)] * _SEEDS)

    def with_halves_of(self, batch: Any, count: int) -> Self | None:
        """Return a copy with a real micro-batch of `count` samples in place of ab. None if that cannot be halved."""
        size, small = count // 2, self.halves[0][1]
        if count % 2 or size <= self.size:
            return None
        try:
            first, second = (_rows(batch, small, range(at, at + size), count, self.size) for at in (0, size))
        except (_NoRows, KeyError, TypeError, AttributeError):
            return None
        return dataclasses.replace(self, size=size, halves=[(batch, first, second)] * _SEEDS)


def _rows(batch: Any, small: Any, rows: Sequence[int], count: int, small_count: int) -> Any:
    """Select `rows` from a batch of `count` samples. Comparing with the `small` batch finds the batch dimension."""
    if isinstance(batch, Tensor | np.ndarray):
        if batch.shape == small.shape:
            return batch
        for dimension, sizes in enumerate(zip(batch.shape, small.shape, strict=False)):
            if sizes == (count, small_count):
                index: Any = (*[slice(None)] * dimension, list(rows))
                return batch[index]
    elif isinstance(batch, MutableMapping):
        chosen = copy.copy(batch)
        chosen.update({key: _rows(batch[key], small[key], rows, count, small_count) for key in batch})
        return chosen
    elif isinstance(batch, list | tuple):
        make: Any = getattr(batch, "_make", type(batch))
        if len(batch) == len(small):
            return make(_rows(item, other, rows, count, small_count) for item, other in zip(batch, small, strict=True))
        if len(batch) == count:
            return make(batch[row] for row in rows)
    elif batch is None or (isinstance(batch, str | float | bool) and type(batch) is type(small)):
        return batch
    raise _NoRows


def _numbers_its_rows(batch: Any, count: int) -> bool:
    return any(
        isinstance(leaf, Tensor) and leaf.shape == (count,) and leaf.tolist() == [*range(count)]
        for leaf in tree_leaves(batch)
    )


def _values_differ(one: Any, other: Any) -> bool:
    """Whether the same samples get different values when collated with different neighbours. Padding is ignored."""
    pairs = [pair for pair in zip(tree_leaves(one), tree_leaves(other), strict=False) if isinstance(pair[0], Tensor)]
    if any(first.shape != second.shape for first, second in pairs):
        return False
    floats = [pair for pair in pairs if pair[0].is_floating_point() and pair[0].layout == torch.strided]
    return not all(torch.allclose(first, second, equal_nan=True) for first, second in floats)


def _sum(parts: Sequence[Mapping[str, Total]], name: str) -> float:
    return math.fsum(part[name].value for part in parts)


def _allowed(parts: Sequence[Mapping[str, Total]], name: str, rounding: float) -> float:
    totals = [part[name] for part in parts]
    scale = math.fsum(max(abs(total.value), _SMALLEST_LOSS * total.items) for total in totals)
    return scale * max(rounding, *(2 * total.epsilon for total in totals))


def are_equal(one: Totals, other: Totals) -> bool:
    """Whether the totals are equal, up to the rounding of non-deterministic kernels."""
    return all(abs(one[name].value - other[name].value) <= _allowed([one, other], name, 0) for name in one)


def samples_interact(batches: TrialBatches, measure: Measure, rounding: float) -> bool:
    for seed in range(2):  # one permutation of a few samples may happen to stay within the groups
        ab, cd, ad, cb = parts = [measure(pair, 2 * batches.size, seed) for pair in batches.pairs]
        for name in ab:
            if not abs(_sum([ab, cd], name) - _sum([ad, cb], name)) <= _allowed(parts, name, rounding):
                return True
    return batches.is_mixed_in_collating


def halves_add_up(batches: TrialBatches, measure: Measure, rounding: float) -> bool:
    """Whether a batch's loss equals that of its halves. A random loss may differ by its spread over a few seeds."""
    wholes, halves = [], []
    for seed, (both, first, second) in enumerate(batches.halves):
        wholes.append(measure(both, 2 * batches.size, seed))
        halves.append([measure(first, batches.size, seed), measure(second, batches.size, _SEEDS + seed)])
        if seed in (0, _SEEDS - 1) and all(_agree(wholes, halves, name, rounding) for name in wholes[0]):
            return True
    return False


def _agree(wholes: list[Totals], halves: list[list[Totals]], name: str, rounding: float) -> bool:
    expected, found = [whole[name].value for whole in wholes], [_sum(pair, name) for pair in halves]
    spread = max(expected) - min(expected) + max(found) - min(found)
    allowed = _allowed(halves[0], name, rounding) + _SPREADS_ALLOWED * spread
    return abs(statistics.fmean(expected) - statistics.fmean(found)) <= allowed
