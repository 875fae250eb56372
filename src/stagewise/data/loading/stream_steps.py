"""Cuts a stream into steps, and finds its way back to any of them.

A position holds digests of the samples that follow it. A resume so finds out whether the stream's state, or else
a replay, has really led back there.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from torch.utils.data import IterableDataset

from stagewise.data.data_sources import DataSource
from stagewise.data.loading.readers import Reader
from stagewise.data.loading.repeatability import (
    Sketch,
    are_alike,
    call_in_child,
    repeats_itself,
    sample_digest,
    sketch_of,
)
from stagewise.data.loading.workers import iterate_within, run_worker_inits, unaware_of_worker
from stagewise.data.own_generators import OwnGenerators, roots_of
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError

log = logging.getLogger(__name__)


class StreamPosition(TypedDict):
    """Where a stream stands after a step. Checkpoints store these keys; the first release wrote the first three."""

    epoch: int
    samples: int  # read so far in that epoch
    state: Any  # the reader's, if it has one
    following: NotRequired[list[int]]  # digests of the next step's first samples
    sketches: NotRequired[list[Sketch]]  # of the same samples
    own_generators: NotRequired[int]  # a digest of their states; 0 if it has none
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
    is_astray: bool  # the stream has gone on with other samples than those that its position holds digests of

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
        self.is_astray = False
        # Its own generators run on through the epochs, as in a plain loop, whatever else draws from them.
        self.generators = OwnGenerators(roots_of(source, collates=False), source.origins)
        self.generators.find()
        self.first_states = {
            path: source.stream_starts.get(id(self.generators.found[path]), state)
            for path, state in self.generators.states().items()
        }
        self.has_generators: bool | None = None  # None until an epoch's first step has been read

    def __iter__(self) -> Iterator[Step]:
        return self._read(self._all_steps)

    def _read(self, items: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return iterate_within(partial(self.generators.running_on, dict(self.first_states)), unaware_of_worker(items))

    def _read_in_child(self, items: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        run_worker_inits(self.source.parts)
        return self._read(items)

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
            if resumed and epoch >= self.start.epoch:  # no step takes what was left of an epoch that is over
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
        """The same samples. Notes if the first few are not those that were to follow."""
        sketches = self.saved.get("sketches")
        for number, digest in enumerate(self.saved.get("following", ())):
            found = list(itertools.islice(samples, 1))
            is_same = found and (
                digest == sample_digest(found[0]) or (sketches and are_alike(sketches[number], sketch_of(found[0])))
            )
            self.is_astray |= not is_same
            yield from found
        yield from samples

    def can_resume(self) -> bool:
        """False if a trial shows that neither a replay nor the stream's state would lead back to a position."""
        if repeats_itself(partial(self._read_in_child, partial(self._samples, self.start.epoch, 0, None))):
            return True
        if not self.reader.stateful:
            return False
        after = call_in_child(lambda: next(self._read_in_child(self._all_steps)).position_after, _PATIENCE_SECONDS)
        return after is None or self._from_state(after) in (None, (after["following"], after["own_generators"]))

    def check_state(self) -> None:
        """Replay, if the stream's state does not lead back to its position."""
        if self.replays or "following" not in self.saved:
            return
        expected = self.saved["following"], self.saved.get("own_generators", 0)
        found = self._from_state(self.saved)
        # A stream that gives other samples each time would gain nothing from a replay.
        if found not in (None, expected) and found == self._from_state(self.saved):
            log.warning("The training stream's state_dict does not lead back to its place, so the resume replays it.")
            self.replays = True

    def _from_state(self, saved: StreamPosition) -> tuple[list[int], int] | None:
        """The digests of the next step's samples and of the generators, after a child has loaded the saved state."""

        def digests() -> Iterator[tuple[list[int], int]]:
            samples = self._samples(saved["epoch"], saved["samples"], saved["state"])
            yield _digests(list(itertools.islice(samples, saved["read_ahead"]))), self._digest_of_generators()

        return call_in_child(lambda: next(self._read_in_child(digests)), _PATIENCE_SECONDS)

    def _digest_of_generators(self) -> int:
        """Their state may show in the samples only in a later epoch."""
        if not self.reader.stateful or self.has_generators is False:
            return 0
        generators = OwnGenerators(self.generators.roots, {})  # the stream may have made new ones
        self.has_generators = generators.find()
        return derive_seed(repr(generators.states())) if self.has_generators else 0

    def _steps(self, epoch: int, samples_read: int, samples: Iterator[Any]) -> Iterator[Step]:
        size, self.has_generators = self.size, None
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
                sketches=[sketch_of(sample) for sample in step[:_DIGESTED_SAMPLES]],
                own_generators=self._digest_of_generators(),
                read_ahead=size,
            )
            is_astray, self.is_astray = self.is_astray, False
            yield Step(data, len(step) < size, _Untouched(after), is_astray)


def _digests(step: list[Any]) -> list[int]:
    return [sample_digest(sample) for sample in step[:_DIGESTED_SAMPLES]]
