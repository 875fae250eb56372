"""Loads batches from indexed datasets, each with its own seed."""

from collections.abc import Callable
from typing import TypeVar

from stagewise.data.data_sources import DataSource, set_epoch
from stagewise.data.own_generators import OwnGenerators, States, roots_of

Batch = TypeVar("Batch")


class SeededLoads:
    """Seeds the data's generators around each load. Each worker has a copy."""

    def __init__(self, source: DataSource, origins: States) -> None:
        self.source = source
        self.generators = OwnGenerators(roots_of(source), origins)
        self.may_have_changed = True  # whether to look for generators at the next load

    def set_epoch(self, epoch: int, seed: int) -> None:
        self.generators.find()
        for part in self.source.parts:
            with self.generators.seeded(seed):
                set_epoch(part.dataset, epoch)
        self.may_have_changed = True

    def load(self, make_batch: Callable[[], Batch], seed: int) -> Batch:
        is_first, self.may_have_changed = self.may_have_changed, False
        if is_first:
            self.generators.find()
        with self.generators.seeded(seed):
            batch = make_batch()
        # A generator that the dataset has just created lazily was not seeded, so load again.
        return self.load(make_batch, seed) if is_first and self.generators.find() else batch
