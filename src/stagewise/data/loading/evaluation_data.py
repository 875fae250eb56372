"""Batches for validation and test: every sample once, in order, with the same randomness each time."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from stagewise.data.data_sources import DataPart, DataSource, member_datasets
from stagewise.data.loading.repeatability import REPEATABLE, is_repeatable
from stagewise.data.loading.seeded_loads import SeededLoads
from stagewise.data.loading.workers import Workers, iterate_within, outside_worker, run_worker_inits
from stagewise.data.own_generators import OwnGenerators, note_origins, roots_of
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError


class _IndexedBatches:
    """Maps a batch index to the batch and its number of samples."""

    def __init__(self, source: DataSource, batch_size: int, key: int) -> None:
        (self.part,) = source.parts
        self.batch_size = batch_size
        self.key = key
        self.loads = SeededLoads(source, source.origins)

    def __getitem__(self, number: int) -> tuple[Any, int]:
        order = self.part.order
        assert order is not None
        start = number * self.batch_size
        indices = order.take(self.key, 0, start, min(start + self.batch_size, order.size(self.key, 0)))
        size = len(indices[0] if self.part.by_index_list else indices)
        return self.loads.load(
            lambda: self.part.collate(self.part.samples(indices)), derive_seed(self.key, number)
        ), size


class _StreamedBatches(IterableDataset[tuple[Any, int]]):
    """Yields each batch of a stream with its number of samples."""

    def __init__(self, source: DataSource, batch_size: int, key: int) -> None:
        (self.part,) = source.parts
        self.generators = OwnGenerators(roots_of(source), source.origins)
        self.batch_size = batch_size
        self.key = key
        members = member_datasets(self.part.dataset)
        # A stream that remembers its position would otherwise let one pass depend on those before it.
        self.starts = [
            (member, copy.deepcopy(member.state_dict())) for member in members if hasattr(member, "load_state_dict")
        ]

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        self.generators.find()
        continuing_from = partial(self.generators.continuing_from, self.generators.seeded_states(self.key))
        return iterate_within(continuing_from, outside_worker(self._batches))

    def check_repeatable(self) -> None:
        def read() -> Iterator[Any]:
            run_worker_inits([self.part])
            return iter(self)

        if not is_repeatable(read):
            raise StagewiseError(
                f"The evaluation stream {type(self.part.dataset).__name__} gives different samples on each read, "
                f"so the processes would count some twice and others never. {REPEATABLE}"
            )

    def _batches(self) -> Iterator[tuple[Any, int]]:
        for stream, start in self.starts:
            stream.load_state_dict(copy.deepcopy(start))
        reseed(self.key)
        samples = iter(self.part.dataset)
        for number in itertools.count():
            reseed(derive_seed(self.key, number))
            if not (batch := list(itertools.islice(samples, self.batch_size))):
                return
            yield self.part.collate(batch), len(batch)


class EvaluationData:
    """One evaluation dataset, as a loader for Lightning. `sizes` holds each batch's number of samples, if known."""

    def __init__(
        self,
        part: DataPart,
        batch_size: int,
        key: int,
        *,
        workers: int,
        pin_memory: bool,
        limit: int | None,
        as_single_process: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.as_single_process = as_single_process
        self.dataset = part.dataset
        self.batch_size = 1 if part.prebatched else batch_size
        self.knows_sizes = part.by_index_list or not part.prebatched
        self.key = key
        self.limit = limit
        self.sizes: dict[int, int | None] = {}  # by batch index
        self.numbers: list[int] | None = None  # the indices of all batches; None for a stream
        self.wanted: list[int] = []  # the indices of the batches for the workers to load
        self.was_checked = False
        source = DataSource([part])
        note_origins(source, {})
        if part.order is None:
            stream = _StreamedBatches(source, self.batch_size, key)
            self.workers = Workers(stream, None, 0, pin_memory=pin_memory, parts=[part])
        else:
            count = math.ceil(part.order.size(key, 0) / self.batch_size)
            self.numbers = list(range(count)[:limit])
            batches = _IndexedBatches(source, self.batch_size, key)
            self.workers = Workers(batches, self.wanted, workers, pin_memory=pin_memory, parts=[part])

    def __len__(self) -> int:
        if self.numbers is None:
            raise TypeError("A stream has no length.")
        return len(self.numbers)

    def __iter__(self) -> Iterator[Any]:
        return (batch for _, batch in self._numbered(self.numbers))

    def share(self, rank: int, processes: int, evenly: bool) -> Iterator[tuple[int, Any, bool]]:
        """Yield one process's batches as (index, batch, whether to include it in the results).

        `evenly` gives all processes the same number of batches, by padding with the last batch, which is not included.
        """
        if self.numbers is None:  # each process reads all of a stream
            if processes > 1 and not self.was_checked:
                self.was_checked = True
                with self.as_single_process():
                    self.workers.dataset.check_repeatable()
            number, batch = -1, None
            for number, batch in self._numbered(None):
                if number % processes == rank:
                    yield number, batch, True
            if evenly and number >= 0 and number % processes < rank:
                yield number, batch, False
            return
        own = self.numbers[rank::processes]
        filler = self.numbers[-1:] if evenly and len(own) * processes < len(self.numbers) else []
        for position, (number, batch) in enumerate(self._numbered(own + filler)):
            yield number, batch, position < len(own)

    def _numbered(self, numbers: list[int] | None) -> Iterator[tuple[int, Any]]:
        self.sizes = {}
        self.wanted[:] = numbers or ()
        self.workers.close()  # new workers see the dataset as it is now, as they would after a resume
        if numbers is not None:
            self.workers.dataset.loads.may_have_changed = True
        batches = iterate_within(self.as_single_process, itertools.islice(self.workers, self.limit))
        for (batch, size), number in zip(batches, itertools.count() if numbers is None else numbers, strict=False):
            self.sizes[number] = size if self.knows_sizes else None
            reseed(derive_seed(self.key, "model", number))
            yield number, batch

    def close(self) -> None:
        self.workers.close()
