"""Training batches from an unsharded stream.

Each process reads all samples in order, in at most one worker, and keeps its own micro-batches. With more workers, the
order would depend on their number.
"""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import Any

from stagewise.data.data_sources import DataSource, MixedStreams
from stagewise.data.loading.readers import reader_of_source
from stagewise.data.loading.stream_steps import Step, Steps
from stagewise.data.loading.workers import Workers
from stagewise.data.own_generators import OwnGenerators, roots_of
from stagewise.data.position import BatchLayout, DataPosition, StepBatches, part_batch_sizes
from stagewise.data.seeds import derive_seed
from stagewise.errors import StagewiseError

log = logging.getLogger(__name__)


def refuse_unequal_parts(source: DataSource, layout: BatchLayout) -> None:
    if len(source.parts) > 1 and (source.mode == "max_size" or len(set(part_batch_sizes(source, layout))) > 1):
        raise StagewiseError(
            "Streams can be combined only with equal batch sizes, in the modes min_size and max_size_cycle."
        )


class RowCollator:
    """Collates a reader's rows into a batch. With several parts, a row holds one sample of each."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.generators = OwnGenerators(roots_of(source, datasets=False), source.origins)
        self.generators.find()

    def __call__(self, rows: list[Any], seed: int) -> Any:
        parts = self.source.parts
        columns = [rows] if len(parts) == 1 else [list(column) for column in zip(*rows, strict=True)]
        with self.generators.seeded(seed):
            return self.source.assemble([part.collate(column) for part, column in zip(parts, columns, strict=True)])


class StreamedBatches:
    """Reads whole steps from the stream, in this process or in one worker."""

    def __init__(
        self,
        source: DataSource,
        layout: BatchLayout,
        key: int,
        workers: int,
        pin_memory: bool,
        on_diverged: Callable[[], None],
    ) -> None:
        """`on_diverged` is called if the stream resumes with different samples than its position recorded."""
        refuse_unequal_parts(source, layout)
        self.reader = reader_of_source(source, key)
        self.source = source
        self.layout = layout
        self.key = key
        self.count = min(workers, 1)  # of workers
        self.pin_memory = pin_memory
        self.workers: Workers | None = None
        self.steps: Iterator[Step] = iter(())
        self.on_diverged = on_diverged
        self.digest = 0  # of the first samples of all steps in this attempt

    def steps_in(self, epoch: int) -> int | None:
        """Return the number of steps that the stream's length implies. The epoch still ends only when it runs out."""
        dataset = self.source.parts[0].dataset
        if len(self.source.parts) > 1:
            return None
        if isinstance(dataset, MixedStreams):
            return (dataset.samples_per_epoch or 0) // self.layout.batch_size or None
        if isinstance(dataset, Sized):
            return len(dataset) // self.layout.batch_size or None
        return None

    def note_change(self, *, within_epoch: bool) -> None:
        """Continue without a worker, as after a resume: a hook's change does not reach the worker's copy."""
        if self.workers is not None and self.workers.loader is not None:
            if self.count:
                log.info("A hook changes the training stream, so it is read without a worker from here on.")
            self.workers.close()
            self.workers, self.count = None, 0

    def renew_workers(self) -> None:
        """Do nothing: the worker holds the stream's position, so it must stay alive."""

    def steps_from(self, position: DataPosition) -> Steps:
        prepare = partial(self._micro_batches, RowCollator(self.source))
        return Steps(self.source, self.reader, self.layout.batch_size, self.key, position, prepare)

    def rest_of_epoch(self, position: DataPosition) -> Iterator[StepBatches]:
        while True:
            if self.workers is None:
                steps = self.steps_from(position)
                steps.check_state()
                self.workers = Workers(steps, None, self.count, pin_memory=self.pin_memory, parts=self.source.parts)
                self.steps = iter(self.workers)
            step = next(self.steps)
            if step.has_diverged:
                self.on_diverged()
            # After a change of batch size, the rest of the epoch did not fill a step.
            if step.position_after["epoch"] > position.epoch:
                self.steps = itertools.chain([step], self.steps)
                return
            self.digest = zlib.crc32(repr(step.position_after["following"]).encode(), self.digest)
            position = replace(position, step=position.step + 1, stream=dict(step.position_after))
            yield StepBatches(iter(step.data), step.ends_epoch, position)
            if step.ends_epoch:
                return

    def _micro_batches(self, collate: RowCollator, step: list[Any], epoch: int, samples_read: int) -> list[Any]:
        size, batches = self.layout.micro_batch_size, []
        for micro in self.layout.local_micro_batches:
            seed = derive_seed(self.key, "collate", epoch, samples_read, micro)
            batches.append(collate(step[micro * size : (micro + 1) * size], seed))
        return batches

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
