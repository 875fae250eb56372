"""Training batches from streams.

One reader goes through the samples in order, in at most one worker, and each process keeps its share.
More readers would make the order depend on their number.

A position holds digests of the samples that follow it. A resume so finds out whether the stream's state, or else
a replay, has really led back there.
"""

import itertools
import logging
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from torch.utils.data import IterableDataset

from stagewise.data.loading.readers import Reader, ZipReader, reader_for
from stagewise.data.loading.trials import run_in_fork, sample_digest
from stagewise.data.loading.workers import Workers, run_worker_inits, unaware_of_worker
from stagewise.data.position import BatchLayout, DataPosition, StepBatches, part_batch_sizes
from stagewise.data.seeds import derive_seed, generator_states, reseed
from stagewise.data.sources import DataSource, MixedStreams, member_datasets
from stagewise.errors import StagewiseError

log = logging.getLogger(__name__)


class StreamPosition(TypedDict):
    """Where a stream stands after a step. Checkpoints store these keys; the first release wrote the first three."""

    epoch: int
    samples: int  # read so far in that epoch
    state: Any  # the reader's, if it has one
    following: NotRequired[list[int]]  # digests of the next step's first samples
    generators: NotRequired[int]  # a digest of the stream's own generators
    read_ahead: NotRequired[int]  # the samples that had been read beyond the step when that digest was taken


class _Step(NamedTuple):
    """One step's data, as the worker hands it over."""

    micro_batches: list[Any]
    ends_epoch: bool
    position_after: StreamPosition


_DIGESTED_SAMPLES = 16
_PATIENCE_SECONDS = 600


class _Steps(IterableDataset[_Step]):
    """Every step from a position on, through all later epochs."""

    def __init__(self, source: DataSource, reader: Reader, layout: BatchLayout, key: int, start: DataPosition) -> None:
        self.source = source
        self.reader = reader
        self.layout = layout
        self.key = key
        self.start = start
        self.saved = cast(StreamPosition, start.stream or {"epoch": start.epoch, "samples": 0, "state": None})
        # Without a state, the stream is read again from its beginning up to the position.
        self.replays = start.stream is not None and (not reader.stateful or self.saved["state"] is None)

    def __iter__(self) -> Iterator[_Step]:
        return unaware_of_worker(self._all_steps)

    def _all_steps(self) -> Iterator[_Step]:
        saved = self.saved
        # A stream may carry anything from one epoch into the next, so a replay starts where the stream did.
        for epoch in itertools.count(self.start.first_epoch if self.replays else saved["epoch"]):
            resumed = epoch == saved["epoch"]
            samples_read = saved["samples"] if resumed else 0
            samples: Iterator[Any]
            if self.replays:
                samples = itertools.islice(self._samples(epoch, 0, None), samples_read, None)
            else:
                samples = self._samples(epoch, samples_read, saved["state"] if resumed else None)
            if resumed:
                samples = self._checked(samples)
            if epoch < self.start.epoch:  # only replayed
                for _ in samples:
                    pass
            else:
                yield from self._steps(epoch, samples_read, samples)

    def _samples(self, epoch: int, samples_read: int, state: Any) -> Iterator[Any]:
        """An epoch's samples after `samples_read`, each made under a seed of its own."""
        reseed(derive_seed(self.key, "epoch", epoch))
        samples = self.reader.read(epoch, state)
        for number in itertools.count(samples_read):
            reseed(derive_seed(self.key, "sample", epoch, number))
            try:
                yield next(samples)
            except StopIteration:
                return

    def _checked(self, samples: Iterator[Any]) -> Iterator[Any]:
        """The same samples, with a warning if the first few are not those that were to follow."""
        expected = iter(self.saved.get("following", ()))
        for digest, sample in zip(expected, samples, strict=False):
            if digest != sample_digest(sample):
                log.warning(
                    "This resume is not exact: the training stream goes on with other samples than it would have. "
                    "It does not repeat itself, its data has changed, or a hook changes it within an epoch."
                )
                yield sample
                break
            yield sample
        yield from samples

    def check_state(self) -> None:
        """Replay, if the stream's state does not lead back to its position."""
        if self.replays or "following" not in self.saved:
            return
        expected = self.saved["following"], self.saved["generators"]
        found = run_in_fork(self._from_state, _PATIENCE_SECONDS)
        # A stream that gives other samples each time would gain nothing from a replay.
        if found not in (None, expected) and found == run_in_fork(self._from_state, _PATIENCE_SECONDS):
            log.warning("The training stream's state_dict does not lead back to its place, so the resume replays it.")
            self.replays = True

    def _from_state(self) -> tuple[list[int], int]:
        """The digests of the next step's samples and of the generators, after loading the saved state."""
        saved = self.saved
        run_worker_inits(self.source.parts)
        samples = unaware_of_worker(lambda: self._samples(saved["epoch"], saved["samples"], saved["state"]))
        step = list(itertools.islice(samples, saved["read_ahead"]))
        return _digests(step), self._generators()

    def _generators(self) -> int:
        """A digest of the stream's own generators, whose state may show in the samples only in a later epoch."""
        datasets = [member for part in self.source.parts for member in member_datasets(part.dataset)]
        return sample_digest([generator_states(dataset) for dataset in datasets]) if self.reader.stateful else 0

    def _steps(self, epoch: int, samples_read: int, samples: Iterator[Any]) -> Iterator[_Step]:
        size = self.layout.batch_size
        step = list(itertools.islice(samples, size))
        if len(step) < size and samples_read == 0:
            raise StagewiseError(
                f"In epoch {epoch}, the training stream ended after {len(step)} samples, which is less than one "
                f"step of {size}. Lower loader.batch_size, and let __iter__ start again after it has run out."
            )
        while len(step) == size:
            samples_read += size
            state = self.reader.state() if self.reader.stateful else None
            batches = [self._collate(step, micro, epoch, samples_read) for micro in self.layout.local_micro_batches]
            step = list(itertools.islice(samples, size))  # only the next step tells whether this is the last
            after = StreamPosition(
                epoch=epoch,
                samples=samples_read,
                state=state,
                following=_digests(step),
                generators=self._generators(),
                read_ahead=size,
            )
            yield _Step(batches, len(step) < size, after)

    def _collate(self, step: list[Any], micro: int, epoch: int, samples_read: int) -> Any:
        size = self.layout.micro_batch_size
        samples = step[micro * size : (micro + 1) * size]
        reseed(derive_seed(self.key, "collate", epoch, samples_read, micro))
        parts = self.source.parts
        columns = [samples] if len(parts) == 1 else [list(column) for column in zip(*samples, strict=True)]
        return self.source.assemble([part.collate(column) for part, column in zip(parts, columns, strict=True)])


def _digests(step: list[Any]) -> list[int]:
    return [sample_digest(sample) for sample in step[:_DIGESTED_SAMPLES]]


class StreamedBatches:
    """Reads whole steps from the stream, in this process or in one worker."""

    def __init__(self, source: DataSource, layout: BatchLayout, key: int, workers: int, pin_memory: bool) -> None:
        if len(source.parts) > 1 and (source.mode == "max_size" or len(set(part_batch_sizes(source, layout))) > 1):
            raise StagewiseError(
                "Streams can be combined only with equal batch sizes, in the modes min_size and max_size_cycle."
            )
        readers = [reader_for(part, derive_seed(key, number)) for number, part in enumerate(source.parts)]
        self.reader = readers[0] if len(readers) == 1 else ZipReader(readers, source.mode != "min_size")
        self.source = source
        self.layout = layout
        self.key = key
        self.count = min(workers, 1)  # of workers
        self.pin_memory = pin_memory
        self.workers: Workers | None = None
        self.steps: Iterator[_Step] = iter(())

    def steps_in(self, epoch: int) -> int | None:
        """What the stream says of its length; only running out ends an epoch."""
        dataset = self.source.parts[0].dataset
        if len(self.source.parts) > 1:
            return None
        if isinstance(dataset, MixedStreams):
            return (dataset.samples_per_epoch or 0) // self.layout.batch_size or None
        if isinstance(dataset, Sized):
            return len(dataset) // self.layout.batch_size or None
        return None

    def note_change(self, *, within_epoch: bool) -> None:
        """Read on in this process, as after a resume: a hook has changed the stream, of which the worker has a copy."""
        if self.workers is not None and self.workers.loader is not None:
            if self.count:
                log.info("A hook changes the training stream, so it is read without a worker from here on.")
            self.workers.close()
            self.workers, self.count = None, 0

    def renew_workers(self) -> None:
        """Does nothing. The worker holds the stream's position, and so stays."""

    def rest_of_epoch(self, position: DataPosition) -> Iterator[StepBatches]:
        while True:
            if self.workers is None:
                steps = _Steps(self.source, self.reader, self.layout, self.key, position)
                steps.check_state()
                self.workers = Workers(steps, None, self.count, pin_memory=self.pin_memory, parts=self.source.parts)
                self.steps = iter(self.workers)
            step = next(self.steps)
            if (
                step.position_after["epoch"] > position.epoch
            ):  # too little was left of the epoch for a step of a new size
                self.steps = itertools.chain([step], self.steps)
                return
            position = replace(position, step=position.step + 1, stream=dict(step.position_after))
            yield StepBatches(iter(step.micro_batches), step.ends_epoch, position)
            if step.ends_epoch:
                return

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
