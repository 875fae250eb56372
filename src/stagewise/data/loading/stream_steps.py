"""Cuts a stream into steps, and finds its way back to any of them.

A position holds digests of the samples that follow it. A resume so finds out whether the stream's state, or else
a replay, has really led back there.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from torch.utils.data import IterableDataset

from stagewise.data.loading.readers import Reader
from stagewise.data.loading.trials import run_in_fork, sample_digest
from stagewise.data.loading.workers import run_worker_inits, unaware_of_worker
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed, generator_states, reseed
from stagewise.data.sources import DataSource, member_datasets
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


class _Untouched:
    """PyTorch's loader rebuilds the containers that it passes on, and some versions make lists of tuples."""

    def __init__(self, position: StreamPosition) -> None:
        self.position = position


class Step(NamedTuple):
    """What a stream gives to one step, as a worker hands it over."""

    data: Any
    ends_epoch: bool
    after: _Untouched

    @property
    def position_after(self) -> StreamPosition:
        return self.after.position


Prepare = Callable[[list[Any], int, int], Any]
"""Makes a step's data of its samples, their epoch, and the number of samples that were read in it so far."""

_DIGESTED_SAMPLES = 16
_PATIENCE_SECONDS = 600


class Steps(IterableDataset[Step]):
    """Every step from a position on, through all later epochs."""

    def __init__(
        self, source: DataSource, reader: Reader, size: int, key: int, start: DataPosition, prepare: Prepare
    ) -> None:
        """`size` is the number of samples in a step."""
        self.source = source
        self.reader = reader
        self.size = size
        self.prepare = prepare
        self.key = key
        self.start = start
        self.saved = cast(StreamPosition, start.stream or {"epoch": start.epoch, "samples": 0, "state": None})
        # Without a state, the stream is read again from its beginning up to the position.
        self.replays = start.stream is not None and (not reader.stateful or self.saved["state"] is None)

    def __iter__(self) -> Iterator[Step]:
        return unaware_of_worker(self._all_steps)

    def _all_steps(self) -> Iterator[Step]:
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

    def _steps(self, epoch: int, samples_read: int, samples: Iterator[Any]) -> Iterator[Step]:
        size = self.size
        step = list(itertools.islice(samples, size))
        if len(step) < size and samples_read == 0:
            raise StagewiseError(
                f"In epoch {epoch}, the training stream or a shard of it ended after {len(step)} samples, which is "
                f"less than one step of {size}. Lower loader.batch_size, and let __iter__ start again after it has "
                "run out."
            )
        while len(step) == size:
            samples_read += size
            state = self.reader.state() if self.reader.stateful else None
            data = self.prepare(step, epoch, samples_read)
            step = list(itertools.islice(samples, size))  # only the next step tells whether this is the last
            after = StreamPosition(
                epoch=epoch,
                samples=samples_read,
                state=state,
                following=_digests(step),
                generators=self._generators(),
                read_ahead=size,
            )
            yield Step(data, len(step) < size, _Untouched(after))


def _digests(step: list[Any]) -> list[int]:
    return [sample_digest(sample) for sample in step[:_DIGESTED_SAMPLES]]
