"""Builds batches of chosen samples, for the check of how the batch is divided."""

import io
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from stagewise.data.data_sources import DataPart, DataSource
from stagewise.data.loading.mix_reader import reader_for
from stagewise.data.loading.readers import Cycle
from stagewise.data.loading.repeatability import call_in_child
from stagewise.data.loading.seeded_loads import SeededLoads
from stagewise.data.loading.workers import outside_worker, run_worker_inits
from stagewise.data.seeds import derive_seed, reseed

Group = tuple[Sequence[int], int]
"""A batch's sample positions within the epoch, and the seed for collating them."""

_TIMEOUT_SECONDS = 20


def trial_batches(
    source: DataSource, sizes: Sequence[int], key: int, epoch: int, groups: Sequence[Group]
) -> list[Any] | None:
    """A batch for each group, or None if a child process cannot make them. `sizes` is each part's batch size."""

    def pickled_batches() -> bytes:
        run_worker_inits(source.parts)
        count = 1 + max(number for numbers, _ in groups for number in numbers)
        columns = []  # for each part and sample number, its samples: a part with larger batches has several
        for number, (part, size) in enumerate(zip(source.parts, sizes, strict=True)):
            samples = _samples(part, derive_seed(key, number, 0), epoch)
            columns.append([list(itertools.islice(samples, math.ceil(size / sizes[0]))) for _ in range(count)])
        loads = SeededLoads(source, source.origins)
        return _pickled([loads.load(partial(_collate, source, columns, numbers), seed) for numbers, seed in groups])

    if any(part.prebatched for part in source.parts):
        return None
    pickled = call_in_child(pickled_batches, _TIMEOUT_SECONDS)
    return None if pickled is None else list(pickle.loads(pickled))


def _samples(part: DataPart, key: int, epoch: int) -> Iterator[bytes]:
    def read() -> Iterator[bytes]:
        reseed(key)
        cycle = Cycle(reader_for(part, key), epoch)
        while True:
            yield _pickled(cycle.take())  # each batch gets a copy, as collating may change it

    return outside_worker(read) if part.order is None else read()


def _collate(source: DataSource, columns: list[list[list[bytes]]], numbers: Sequence[int]) -> Any:
    chosen = [[pickle.loads(sample) for number in numbers for sample in column[number]] for column in columns]
    return source.assemble([part.collate(samples) for part, samples in zip(source.parts, chosen, strict=True)])


class _WithoutViews(pickle.Pickler):
    """Clones tensors, as pickling a view would include its whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _WithoutViews(file).dump(value)
    return file.getvalue()
