"""Sample orders that compute any slice of an epoch without listing the whole epoch."""

import functools
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from stagewise.data.seeds import derive_seed

Numbers = NDArray[np.uint64]

_ROUNDS = 8
_BLOCK = 8192  # positions shuffled at once, to spread NumPy's cost per call over many batches


class Order(Protocol):
    """Maps each position in an epoch to a sample. `key` seeds all of its randomness."""

    def size(self, key: int, epoch: int) -> int:
        """The number of samples in the epoch."""

    def take(self, key: int, epoch: int, start: int, stop: int) -> list[Any]:
        """The dataset's indices at these positions of the epoch. Equal arguments give equal indices."""


def _scramble(numbers: Numbers) -> Numbers:
    """SplitMix64's finaliser. NumPy's generators are avoided, as their output may change between versions."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def permute(positions: Numbers, size: int, key: int, *, inverse: bool = False) -> Numbers:
    """Map the positions through a random permutation of range(size), or through its inverse.

    The permutation is a Feistel network over the next power of four, applied again to results outside the range.
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(key, number)) for number in range(_ROUNDS)]
    result = positions.copy()
    pending = np.arange(len(result))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        if inverse:
            for round_key in reversed(keys):
                left, right = right ^ (_scramble(left + round_key) & mask), left
        else:
            for round_key in keys:
                left, right = right, left ^ (_scramble(right + round_key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result


@functools.lru_cache(maxsize=32)
def _shuffled_block(size: int, key: int, block: int) -> list[int]:
    positions = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, size), dtype=np.uint64)
    indices: list[int] = permute(positions, size, key).tolist()
    return indices


def shuffled(size: int, key: int, start: int, stop: int) -> list[int]:
    """Return the slice [start:stop] of a random permutation of range(size)."""
    indices: list[int] = []
    for block in range(start // _BLOCK, (stop - 1) // _BLOCK + 1):
        first = block * _BLOCK
        indices += _shuffled_block(size, key, block)[max(start - first, 0) : stop - first]
    return indices


def uniform(key: int, start: int, stop: int) -> NDArray[np.float64]:
    """Numbers in [0, 1), one for each position."""
    counters = np.arange(start, stop, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    return (_scramble(counters) >> np.uint64(11)) / float(1 << 53)


class InOrder:
    """Every sample once, in the dataset's order."""

    def __init__(self, dataset: Sized) -> None:
        self.dataset = dataset

    def size(self, key: int, epoch: int) -> int:
        return len(self.dataset)

    def take(self, key: int, epoch: int, start: int, stop: int) -> list[Any]:
        return list(range(start, stop))


class Shuffled(InOrder):
    """Every sample once, reshuffled each epoch."""

    def take(self, key: int, epoch: int, start: int, stop: int) -> list[Any]:
        return shuffled(len(self.dataset), derive_seed(key, epoch), start, stop)


class Drawn:
    """Samples drawn with replacement, in proportion to their weights."""

    def __init__(self, weights: Any, count: int) -> None:
        self.bounds = np.cumsum(np.asarray(weights, dtype=np.float64))
        self.count = count

    def size(self, key: int, epoch: int) -> int:
        return self.count

    def take(self, key: int, epoch: int, start: int, stop: int) -> list[Any]:
        points = uniform(derive_seed(key, epoch), start, stop) * self.bounds[-1]
        indices: list[int] = np.searchsorted(self.bounds, points, side="right").tolist()
        return indices


class DrawnBySampler(Drawn):
    """Samples drawn by the weights of a `WeightedRandomSampler`, which a hook may change."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.refresh()

    def refresh(self) -> None:
        super().__init__(self.sampler.weights, self.sampler.num_samples)


def quota_edges(weights: Sequence[float], count: int) -> list[int]:
    """Divide `count` slots in proportion to the weights."""
    return [0, *np.round(np.cumsum(weights) / sum(weights) * count).astype(np.int64).tolist()]


class Interleaved:
    """Mixes concatenated datasets by fixed weights: an epoch shuffles a quota of the next samples of each."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], count: int) -> None:
        self.sizes = sizes
        self.count = count
        # Member n fills the slots from edges[n] to edges[n + 1].
        self.edges = quota_edges(weights, count)

    def size(self, key: int, epoch: int) -> int:
        return self.count

    def take(self, key: int, epoch: int, start: int, stop: int) -> list[Any]:
        slots = np.array(shuffled(self.count, derive_seed(key, epoch), start, stop), dtype=np.int64)
        indices = np.zeros_like(slots)
        for member, size in enumerate(self.sizes):
            low, high = self.edges[member : member + 2]
            passes, offsets = np.divmod(epoch * (high - low) + slots - low, size)
            of_member = (low <= slots) & (slots < high)
            for pass_number in np.unique(passes[of_member]).tolist():
                chosen = of_member & (passes == pass_number)
                picked = permute(
                    offsets[chosen].astype(np.uint64), size, derive_seed(key, "member", member, pass_number)
                )
                indices[chosen] = picked.astype(np.int64) + sum(self.sizes[:member])
        result: list[int] = indices.tolist()
        return result


class Seeding(Protocol):
    """The generators that a sampler may draw from."""

    def find(self) -> bool: ...

    def seeded(self, key: int) -> AbstractContextManager[None]: ...


class Sampled:
    """The order of the user's sampler, which is iterated once per epoch with that epoch's seed."""

    generators: Seeding

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.listed: tuple[tuple[int, int], list[Any]] | None = None

    def seed_with(self, generators: Seeding) -> None:
        """Set the generators to seed. Must be called before the order is used."""
        self.generators, self.listed = generators, None

    def size(self, key: int, epoch: int) -> int:
        return len(self._list(key, epoch))

    def take(self, key: int, epoch: int, start: int, stop: int) -> list[Any]:
        return self._list(key, epoch)[start:stop]

    def refresh(self) -> None:
        self.listed = None

    def _list(self, key: int, epoch: int) -> list[Any]:
        if self.listed is None or self.listed[0] != (key, epoch):
            self.listed = (key, epoch), self.run_through(key, epoch)
        return self.listed[1]

    def run_through(self, key: int, epoch: int) -> list[Any]:
        self.generators.find()
        with self.generators.seeded(derive_seed(key, epoch)):
            for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)
                if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                    generator.manual_seed(derive_seed(key, epoch))  # stored results depend on this seed
            return list(self.sampler)
