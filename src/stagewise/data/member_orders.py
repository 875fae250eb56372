"""The order of an indexed member of a Mix, once the mixture has changed.

The member goes through its samples pass by pass. A pass leaves out the samples that have been given that often before,
so none comes again before all have come. How often a sample was given is computed from a few numbers, by inverting the
permutations that chose it. Nothing is replayed, and no list of samples is stored.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stagewise.data.orders import Numbers, permute
from stagewise.data.seeds import derive_seed
from stagewise.errors import StagewiseError

Counts = NDArray[np.int64]
Cursor = tuple[int, int]
"""A pass, and the next position in its permutation."""

_BLOCK = 8192
_COUNTED_AT_ONCE = 1 << 20  # a member of up to this size keeps the counts of all its samples


class Given(Protocol):
    """What an earlier order has given of a member."""

    @property
    def least(self) -> int:
        """No sample has been given less often."""

    def counts(self, samples: Numbers) -> Counts: ...


@dataclass(frozen=True)
class GivenInPasses:
    """By an order that shuffles each pass. With several shards, each has its own order of every n-th sample."""

    size: int
    shards: int
    cursors: Mapping[int, tuple[int, Cursor]]  # by shard, its key and how far it has come
    first_pass: int = 0

    @property
    def least(self) -> int:
        passes = [number - self.first_pass for _, (number, _) in self.cursors.values()]
        return min(passes) if len(passes) == self.shards else 0

    def counts(self, samples: Numbers) -> Counts:
        found = np.zeros(len(samples), np.int64)
        within, shards = np.divmod(samples, np.uint64(self.shards))
        for shard in self.cursors.keys() & np.unique(shards).tolist():
            key, (number, offset) = self.cursors[shard]
            size, chosen = len(range(shard, self.size, self.shards)), shards == shard
            positions = permute(within[chosen], size, derive_seed(key, number), inverse=True)
            found[chosen] = number - self.first_pass + (positions < offset)
        return found


@dataclass(frozen=True)
class GivenInQuotas:
    """By `Interleaved`, up to a position in an epoch. An earlier epoch's leftover counts as given."""

    size: int
    key: int
    member: int
    edges: Sequence[int]
    first_epoch: int
    epoch: int
    position: int

    @property
    def _quota(self) -> int:
        return self.edges[self.member + 1] - self.edges[self.member]

    @property
    def least(self) -> int:
        return max(0, self.epoch * self._quota // self.size - self.first_epoch * self._quota // self.size - 1)

    def counts(self, samples: Numbers) -> Counts:
        # These are places in the member's endless sequence of passes.
        first, current = self.first_epoch * self._quota, self.epoch * self._quota
        end = current + (self._quota if self.position else 0)
        found = np.full(len(samples), self.least, np.int64)
        for number in {first // self.size, *range(current // self.size, end // self.size + 1)}:
            offsets = permute(samples, self.size, derive_seed(self.key, "member", self.member, number), inverse=True)
            places = offsets.astype(np.int64) + number * self.size
            found += (first <= places) & (places < current)
            in_epoch = (current <= places) & (places < end)
            slots = (places[in_epoch] - current + self.edges[self.member]).astype(np.uint64)
            positions = permute(slots, self.edges[-1], derive_seed(self.key, self.epoch), inverse=True)
            found[in_epoch] += positions < self.position
        return found


class MemberOrder:
    """The order of a member, or of every n-th of its samples."""

    def __init__(self, size: int, key: int, earlier: Sequence[Given] = (), shard: int = 0, shards: int = 1) -> None:
        self.samples = range(shard, size, shards)
        self.key = key
        self.earlier = earlier
        self.start: Cursor = max((given.least for given in earlier), default=0), 0
        self._block = functools.lru_cache(maxsize=2)(self._compute_block)

    def take(self, cursor: Sequence[int], count: int) -> tuple[list[int], Cursor]:
        """Return the next indices, counted within the shard, and the cursor after them."""
        if count and not self.samples:
            raise StagewiseError("One of the training datasets yields no sample.")
        indices: list[int] = []
        number, offset = cursor
        while len(indices) < count:
            if offset >= len(self.samples):
                number, offset = number + 1, 0
            offsets, of_block = self._block(number, offset // _BLOCK)
            first = bisect.bisect_left(offsets, offset)
            last = min(len(offsets), first + count - len(indices))
            indices += of_block[first:last]
            offset = offsets[last - 1] + 1 if len(indices) == count else (offset // _BLOCK + 1) * _BLOCK
        return indices, (number, offset)

    def _compute_block(self, number: int, block: int) -> tuple[list[int], list[int]]:
        """Return the positions that the pass does not leave out, and their samples."""
        size = len(self.samples)
        offsets = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, size), dtype=np.uint64)
        indices = permute(offsets, size, derive_seed(self.key, number))
        counts = self._all_counts[indices] if size <= _COUNTED_AT_ONCE and self.earlier else self._counts(indices)
        return offsets[counts <= number].tolist(), indices[counts <= number].tolist()

    @functools.cached_property
    def _all_counts(self) -> Counts:
        return self._counts(np.arange(len(self.samples), dtype=np.uint64))

    def _counts(self, indices: Numbers) -> Counts:
        """Each order has left out what those before it had given, so the highest count is the total."""
        samples = indices * np.uint64(self.samples.step) + np.uint64(self.samples.start)
        found = np.zeros(len(samples), np.int64)
        for given in self.earlier:
            found = np.maximum(found, given.counts(samples))
        return found
