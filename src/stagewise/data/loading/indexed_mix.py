"""The samples of a Mix without streams.

While the mixture has never changed, an epoch is a shuffle of a fixed quota of each member. From the first change on,
each sample's member is drawn by the step's weights, and gives the next sample of its own order.
"""

import functools
import itertools
from typing import Any, TypedDict

import numpy as np

from stagewise.data.data_sources import Mixture
from stagewise.data.loading.mix_reader import given_before
from stagewise.data.member_orders import Cursor, MemberOrder
from stagewise.data.orders import Drawn, Interleaved
from stagewise.data.past_data import Uses, continued_key, given_in_quotas
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed


class MixProgress(TypedDict):
    """`DataPosition.mixed`. Checkpoints store these keys."""

    weights: list[float]  # those of the first step
    given: list[int]  # samples, by member
    changed_at: tuple[int, int] | None  # an epoch, and the samples before the change in it
    cursors: list[Cursor] | None


class IndexedMix:
    def __init__(self, mixture: Mixture, key: int, uses: list[Uses]) -> None:
        self.mixture = mixture
        self.key = key
        self.uses = uses
        self.sizes = [len(member) for member in mixture.members]
        self.starts = [0, *itertools.accumulate(self.sizes)]  # of the members, in the concatenated dataset
        self.count = mixture.samples_per_epoch or sum(self.sizes)
        self.quotas = functools.cache(lambda *weights: Interleaved(self.sizes, weights, self.count))
        self.orders: list[MemberOrder] = []  # from the change on

    def take(self, position: DataPosition, weights: list[float], count: int) -> tuple[list[int], dict[str, Any]]:
        """Return the indices of the step at a position, and `DataPosition.mixed` after it."""
        before: Any = position.mixed or self._progress_at(position, weights)
        progress: MixProgress = before.copy()
        slots = (position.epoch, position.samples, position.samples + count)
        if progress["changed_at"] is None and weights == progress["weights"] and not any(self.uses):
            indices = self.quotas(*weights).take(derive_seed(self.key, 0, 0), *slots)
            members = np.searchsorted(self.starts, indices, side="right") - 1
            counts = np.bincount(members, minlength=len(weights)).tolist()
        else:
            progress["changed_at"] = progress["changed_at"] or (position.epoch, position.samples)
            self.orders = self.orders or self._orders(position)
            members = Drawn(weights, 0).take(derive_seed(self.key, "members"), *slots)  # type: ignore[assignment]
            counts = np.bincount(members, minlength=len(weights)).tolist()
            cursors = progress["cursors"] or [order.start for order in self.orders]
            taken = [
                order.take(cursor, drawn) for order, cursor, drawn in zip(self.orders, cursors, counts, strict=True)
            ]
            progress["cursors"] = [cursor for _, cursor in taken]
            of_members = [iter(indices) for indices, _ in taken]
            indices = [self.starts[member] + next(of_members[member]) for member in members]
        progress["given"] = [given + count for given, count in zip(progress["given"], counts, strict=True)]
        return indices, dict(progress)

    def _progress_at(self, position: DataPosition, weights: list[float]) -> MixProgress:
        """At the data's start, or at a checkpoint that has no record of it, and so had the unramped weights."""
        samples = (position.epoch - position.first_epoch) * self.count + position.samples
        weights = self.mixture.weights if samples else weights
        given = [round(samples * weight / sum(weights)) for weight in weights]
        return MixProgress(weights=weights, given=given, changed_at=None, cursors=None)

    def _orders(self, position: DataPosition) -> list[MemberOrder]:
        orders = []
        for number, (size, uses) in enumerate(zip(self.sizes, self.uses, strict=True)):
            own = given_in_quotas(position, self.key, self.mixture.weights, self.count, number, size)
            orders.append(MemberOrder(size, continued_key(self.key, number), [*given_before(uses, size), own]))
        return orders
