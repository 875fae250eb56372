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
from stagewise.data.loading.loading_plan import LoadingPlan
from stagewise.data.loading.mix_reader import reader_of_source
from stagewise.data.loading.stream_steps import Reading, Step, Steps, every_turn
from stagewise.data.loading.workers import Workers
from stagewise.data.own_generators import OwnGenerators, roots_of
from stagewise.data.position import BatchLayout, DataPosition, StepBatches, part_batch_sizes
from stagewise.data.ramped_data import DataAttributes, DataSchedule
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

    def __init__(self, source: DataSource, schedule: DataSchedule) -> None:
        self.source = source
        self.schedule = schedule
        self.attributes = DataAttributes(source)
        self.generators = OwnGenerators(roots_of(source, datasets=False), source.origins)
        self.generators.find()

    def __call__(self, rows: list[Any], seed: int, turn: int) -> Any:
        parts = self.source.parts
        columns = [rows] if len(parts) == 1 else [list(column) for column in zip(*rows, strict=True)]
        with self.generators.seeded(seed), self.attributes.at(self.schedule.ramps, self.schedule.step_of(turn)):
            return self.source.assemble([part.collate(column) for part, column in zip(parts, columns, strict=True)])


class StreamedBatches:
    """Reads whole steps from the stream, in this process or in one worker."""

    def __init__(
        self,
        source: DataSource,
        plan: LoadingPlan,
        workers: int,
        pin_memory: bool,
        on_diverged: Callable[[], None],
    ) -> None:
        """`on_diverged` is called if the stream resumes with different samples than its position recorded."""
        refuse_unequal_parts(source, plan.layouts(0))
        self.has_state = reader_of_source(source, plan.key).stateful
        self.source = source
        self.plan = plan
        self.count = min(workers, 1)  # of workers
        self.pin_memory = pin_memory
        self.workers: Workers | None = None
        self.steps: Iterator[Step] = iter(())
        self.on_diverged = on_diverged
        self.digest = 0  # of the first samples of all steps in this attempt

    def steps_in(self, position: DataPosition, batch_size: int) -> int | None:
        """Return the number of steps that the stream's length implies. The epoch still ends only when it runs out."""
        samples = self.samples_in(position.epoch)
        return position.steps_in_epoch(samples, batch_size) if samples and samples >= batch_size else None

    def samples_in(self, epoch: int) -> int | None:
        dataset = self.source.parts[0].dataset
        if len(self.source.parts) > 1:
            return None
        if isinstance(dataset, MixedStreams):
            return dataset.samples_per_epoch
        return len(dataset) if isinstance(dataset, Sized) else None

    def note_change(self, *, within_epoch: bool) -> None:
        """Continue without a worker, as after a resume: a hook's change does not reach the worker's copy."""
        if self.workers is not None and self.workers.loader is not None:
            if self.count:
                log.info("A hook changes the training stream, so it is read without a worker from here on.")
            self.workers.close()
            self.workers, self.count = None, 0

    def renew_workers(self) -> None:
        """Do nothing: the worker holds the stream's position, so it must stay alive."""

    def steps_from(self, position: DataPosition, turn: int, *, from_beginning: bool = False) -> Steps:
        """`from_beginning` leaves out where the members of a Mix continue from."""
        plan = self.plan
        uses = [] if from_beginning else plan.uses
        reading = Reading(plan.key, every_turn(turn), lambda turn: plan.layouts(turn).batch_size, plan.schedule, uses)
        prepare = partial(self._micro_batches, RowCollator(self.source, plan.schedule))
        return Steps(self.source, reading, position, prepare)

    def rest_of_epoch(self, position: DataPosition, first_turn: int) -> Iterator[StepBatches]:
        for turn in itertools.count(first_turn):
            if self.workers is None:
                steps = self.steps_from(position, turn)
                steps.check_state()
                self.workers = Workers(steps, None, self.count, pin_memory=self.pin_memory, parts=self.source.parts)
                self.steps = iter(self.workers)
            step, layout = next(self.steps), self.plan.layouts(turn)
            if step.has_diverged:
                self.on_diverged()
            # After a change of batch size, the rest of the epoch did not fill a step.
            if step.position_after["epoch"] > position.epoch:
                self.steps = itertools.chain([step], self.steps)
                return
            self.digest = zlib.crc32(repr(step.position_after["following"]).encode(), self.digest)
            samples, stream = position.samples + layout.batch_size, dict(step.position_after)
            position = replace(position, step=position.step + 1, samples=samples, left=step.left, stream=stream)
            yield StepBatches(iter(step.data), step.ends_epoch, position, layout)
            if step.ends_epoch:
                return

    def _micro_batches(
        self, collate: RowCollator, step: list[Any], epoch: int, samples_read: int, turn: int
    ) -> list[Any]:
        layout, batches = self.plan.layouts(turn), []
        size = layout.micro_batch_size
        for micro in layout.local_micro_batches:
            seed = derive_seed(self.plan.key, "collate", epoch, samples_read, micro)
            batches.append(collate(step[micro * size : (micro + 1) * size], seed, turn))
        return batches

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
