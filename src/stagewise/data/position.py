"""The position in the training data, and how a step's batch is divided among processes."""

from __future__ import annotations

import fractions
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stagewise.config.schema.consistency import micro_batch_problem
from stagewise.config.schema.settings import Loader
from stagewise.data.data_sources import DataSource
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class DataPosition:
    """A position in the training data. Checkpoints store these fields."""

    origin: int  # the step at which this data came into use
    first_epoch: int  # the epoch at that step
    epoch: int
    step: int  # steps done within the epoch
    samples: int = 0  # in those steps
    left: int | None = None  # samples known to follow the last step in its epoch; None if no batch size can end it
    stream: dict[str, Any] | None = None  # a stream's own position after the last step
    origins: dict[str, Any] | None = None  # the initial states of the data's own random generators
    mixed: dict[str, Any] | None = None  # how far each member of an indexed Mix has come; see indexed_mix.py
    members: dict[str, Any] | None = None  # what the data consists of; see past_data.py
    earlier: list[dict[str, Any]] | None = None  # the data of earlier stages, from which a Mix's members continue

    @classmethod
    def start_of(cls, epoch: int, origin: int) -> DataPosition:
        """Return the initial position in data that is first used in `epoch`, at step `origin`."""
        return cls(origin=origin, first_epoch=epoch, epoch=epoch, step=0)

    def next_epoch(self) -> DataPosition:
        return replace(self, epoch=self.epoch + 1, step=0, samples=0)

    def for_batch_size(self, old: int, new: int) -> DataPosition:
        """Return the position of the first step at the new batch size that repeats no sample."""
        if self.samples != self.step * old:  # a ramp has changed the size within this epoch
            return self
        step = math.ceil(fractions.Fraction(self.samples, new))
        return replace(self, step=step, samples=step * new)

    def steps_in_epoch(self, samples: int, batch_size: int) -> int:
        """The steps of this epoch, which has `samples` samples, if the rest of them have this batch size."""
        return self.step + max(0, samples - self.samples) // batch_size


class StepBatches(NamedTuple):
    """This process's micro-batches for one step."""

    micro_batches: Iterator[Any]
    ends_epoch: bool
    position_after: DataPosition
    layout: BatchLayout


@dataclass(frozen=True)
class BatchLayout:
    """How a batch is divided into micro-batches, which are assigned to the processes round-robin."""

    batch_size: int
    micro_batch_size: int
    rank: int = 0
    processes: int = 1

    @property
    def micro_batches(self) -> int:
        return self.batch_size // self.micro_batch_size

    @property
    def accumulation(self) -> int:
        """The number of micro-batches per process and step."""
        return self.micro_batches // self.processes

    @property
    def local_micro_batches(self) -> range:
        """The numbers of this process's micro-batches within the step."""
        return range(self.rank, self.micro_batches, self.processes)


def batch_layout(loader: Loader, source: DataSource, batch_size: int | None, rank: int, processes: int) -> BatchLayout:
    first = source.parts[0]
    if batch_size is None:
        raise StagewiseError("loader.batch_size is not set. Add it, as in loader: {batch_size: 32}.")
    if first.prebatched and loader.micro_batch_size not in (None, 1):
        raise StagewiseError(
            "The training loader makes its own batches, so loader.micro_batch_size cannot apply. Remove it; "
            "loader.batch_size counts the loader's batches in a step."
        )
    micro_batch_size = 1 if first.prebatched else loader.micro_batch_size
    if problem := micro_batch_problem(batch_size, micro_batch_size, processes):
        raise StagewiseError(f"The batch size {problem}")
    return BatchLayout(batch_size, micro_batch_size or batch_size // processes, rank, processes)


def part_batch_sizes(source: DataSource, layout: BatchLayout) -> list[int]:
    """Return each part's batch size. The first part gets `batch_size`, and the others keep their ratio to it."""
    reference = source.parts[0].batch_size
    sizes = []
    for part in source.parts:
        size, remainder = divmod(layout.batch_size * (part.batch_size or reference or 1), reference or 1)
        if remainder or size % layout.micro_batches:
            raise StagewiseError(
                f"The training loaders' batch sizes, {[part.batch_size for part in source.parts]}, do not all "
                f"divide into {layout.micro_batches} micro-batches. Change them, or loader.micro_batch_size."
            )
        sizes.append(size)
    return sizes
