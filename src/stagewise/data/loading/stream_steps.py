"""Splits a stream into steps, and resumes it at any step.

A position holds digests of the samples that follow it, so a resume can check that loading the stream's state, or
replaying the stream, has reached the same position.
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
    is_repeatable,
    sample_digest,
    sketch_of,
)
from stagewise.data.loading.workers import iterate_within, outside_worker, run_worker_inits
from stagewise.data.own_generators import OwnGenerators, roots_of
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError

log = logging.getLogger(__name__)


class StreamPosition(TypedDict):
    """A stream's position after a step. Checkpoints store these keys; older ones have only the first three."""

    epoch: int
    samples: int  # read so far in that epoch
    state: Any  # the reader's, if it has one
    following: NotRequired[list[int]]  # digests of the next step's first samples
    sketches: NotRequired[list[Sketch]]  # of the same samples
    own_generators: NotRequired[int]  # a digest of the stream's generator states; 0 if it has none
    read_ahead: NotRequired[int]  # the samples that had been read beyond the step when that digest was taken


class _Opaque:
    """Hides a position from PyTorch's loader, which rebuilds containers and may turn tuples into lists."""

    def __init__(self, position: StreamPosition) -> None:
        self.position = position


class Step(NamedTuple):
    """One step's data from a stream, as a worker returns it."""

    data: Any
    ends_epoch: bool
    after: _Opaque
    has_diverged: bool  # the stream resumed with different samples than its position recorded

    @property
    def position_after(self) -> StreamPosition:
        return self.after.position


Prepare = Callable[[list[Any], int, int], Any]
"""Builds a step's data from its samples, the epoch, and the number of samples read so far in that epoch."""

_DIGESTED_SAMPLES = 16
_TIMEOUT_SECONDS = 600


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
        self.has_diverged = False
        # As in a plain loop, the stream's generators continue across epochs. Other users of them have no effect on
        # that.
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
        return iterate_within(partial(self.generators.continuing_from, dict(self.first_states)), outside_worker(items))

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
            if resumed and epoch >= self.start.epoch:  # a finished epoch's leftover samples are never used
                samples = self._checked(samples)
            if epoch < self.start.epoch:  # only replayed
                for _ in samples:
                    pass
            else:
                yield from self._steps(epoch, samples_read, samples)

    def _samples(self, epoch: int, samples_read: int, state: Any) -> Iterator[Any]:
        """Yield an epoch's samples after `samples_read`, reseeding before each."""
        reseed(derive_seed(self.key, "epoch", epoch))
        samples = self.reader.read(epoch, state)
        for number in itertools.count(samples_read):
            reseed(derive_seed(self.key, "sample", epoch, number))
            try:
                yield next(samples)
            except StopIteration:
                return

    def _checked(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Yield the samples, and set `has_diverged` if the first few differ from those that the position recorded."""
        sketches = self.saved.get("sketches")
        for number, digest in enumerate(self.saved.get("following", ())):
            found = list(itertools.islice(samples, 1))
            is_same = found and (
                digest == sample_digest(found[0]) or (sketches and are_alike(sketches[number], sketch_of(found[0])))
            )
            self.has_diverged |= not is_same
            yield from found
        yield from samples

    def can_resume(self) -> bool:
        """Return False if a trial shows that neither a replay nor the stream's state can restore a position."""
        if is_repeatable(partial(self._read_in_child, partial(self._samples, self.start.epoch, 0, None))):
            return True
        if not self.reader.stateful:
            return False
        after = call_in_child(lambda: next(self._read_in_child(self._all_steps)).position_after, _TIMEOUT_SECONDS)
        return after is None or self._from_state(after) in (None, (after["following"], after["own_generators"]))

    def check_state(self) -> None:
        """Fall back to a replay if the stream's state does not restore its position."""
        if self.replays or "following" not in self.saved:
            return
        expected = self.saved["following"], self.saved.get("own_generators", 0)
        found = self._from_state(self.saved)
        # A replay would not help a stream that gives different samples each time.
        if found not in (None, expected) and found == self._from_state(self.saved):
            log.warning("The training stream's state_dict does not restore its position, so the resume replays it.")
            self.replays = True

    def _from_state(self, saved: StreamPosition) -> tuple[list[int], int] | None:
        """Load the saved state in a child process, and return the digests of the next samples and the generators."""

        def digests() -> Iterator[tuple[list[int], int]]:
            samples = self._samples(saved["epoch"], saved["samples"], saved["state"])
            yield _digests(list(itertools.islice(samples, saved["read_ahead"]))), self._digest_of_generators()

        return call_in_child(lambda: next(self._read_in_child(digests)), _TIMEOUT_SECONDS)

    def _digest_of_generators(self) -> int:
        """Return a digest of the generators' states, as a wrong state may affect the samples only in a later epoch."""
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
            has_diverged, self.has_diverged = self.has_diverged, False
            yield Step(data, len(step) < size, _Opaque(after), has_diverged)


def _digests(step: list[Any]) -> list[int]:
    return [sample_digest(sample) for sample in step[:_DIGESTED_SAMPLES]]
