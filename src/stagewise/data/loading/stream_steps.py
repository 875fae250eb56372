"""Splits a stream into steps, and resumes it at any step.

A position holds digests of the samples that follow it, so a resume can check that loading the stream's state, or
replaying the stream, has reached the same position.
"""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from torch.utils.data import IterableDataset

from stagewise.data.data_sources import DataPart, DataSource
from stagewise.data.loading.mix_reader import MemberProgress, MixReader, reader_of_source, seed_epoch, seed_sample
from stagewise.data.loading.ramp_log import RampLog, Run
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
from stagewise.data.past_data import Uses
from stagewise.data.position import DataPosition
from stagewise.data.ramped_data import DataAttributes, DataSchedule, weights_at
from stagewise.data.seeds import derive_seed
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
    ramps: NotRequired[list[Run]]  # up to the samples that were read ahead
    members: NotRequired[list[MemberProgress]]  # of a Mix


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
    left: int | None  # see `DataPosition.left`

    @property
    def position_after(self) -> StreamPosition:
        return self.after.position


Prepare = Callable[[list[Any], int, int, int], Any]
"""Builds a step's data from its samples, the epoch, the number of samples read so far in that epoch, and its turn."""


@dataclass(frozen=True)
class Reading:
    """When a stream, or a shard of it, is read, and how much."""

    key: int
    turns: range
    size: Callable[[int], int]  # the samples in a turn
    schedule: DataSchedule = field(default_factory=lambda: DataSchedule({}))
    uses: list[Uses] = field(default_factory=list)  # see `LoadingPlan`
    shard: tuple[int, int] | None = None  # its index, and the number of shards


def every_turn(first: int, stride: int = 1) -> range:
    return range(first, sys.maxsize, stride)


_DIGESTED_SAMPLES = 16
_TIMEOUT_SECONDS = 600
_END = object()


class Steps(IterableDataset[Step]):
    """Every step from a position on, through all later epochs."""

    def __init__(self, source: DataSource, reading: Reading, start: DataPosition, prepare: Prepare) -> None:
        self.source = source
        self.reading = reading
        self.reader = reader = reader_of_source(source, reading.key)
        self.prepare = prepare
        self.key = reading.key
        self.start = start
        self.saved = cast(StreamPosition, start.stream or {"epoch": start.epoch, "samples": 0, "state": None})
        # Without a state, the stream is read again from its beginning up to the position.
        self.replays = start.stream is not None and (not reader.stateful or self.saved["state"] is None)
        self.has_diverged = False
        self.turns = reading.turns  # those that are still to be read
        self.log = RampLog(self.saved.get("ramps", ()))
        self.attributes = DataAttributes(source)
        self.mix = reader if isinstance(reader, MixReader) else None
        if self.mix:
            uses = reading.uses or [[] for _ in self.mix.mix.members]
            self.mix.begin(self.log, uses, reading.shard, self.saved.get("members"))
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
        has_other_values = self._note_values(saved["epoch"], saved["samples"])
        # A stream may carry anything from one epoch into the next, so a replay starts where the stream did.
        for epoch in itertools.count(self.start.first_epoch if self.replays else saved["epoch"]):
            resumed = epoch == saved["epoch"]
            samples_read = saved["samples"] if resumed else 0
            samples: Iterator[Any]
            if self.replays:
                samples = itertools.islice(self._samples(epoch, 0, None), samples_read, None)
            else:
                samples = self._samples(epoch, samples_read, saved["state"] if resumed else None)
            # A finished epoch's leftover samples are never used.
            if resumed and epoch >= self.start.epoch and not has_other_values:
                samples = self._checked(samples)
            if epoch < self.start.epoch:  # only replayed
                for _ in samples:
                    pass
            else:
                yield from self._steps(epoch, samples_read, samples)

    def _note_values(self, epoch: int, sample: int) -> bool:
        """Log the ramps' values for the next turn, which starts at this sample. Return whether that changes the log."""
        schedule, whole_steps = self.reading.schedule, False
        if self.mix and self.mix.mix.samples_per_epoch:  # once it has changed, it loses no sample at an epoch's end
            names, unramped = self.mix.mix.names, self.mix.mix.weights
            weights = weights_at(schedule.ramps, schedule.step_of(self.turns[0]), names, unramped)
            has_begun = (epoch, sample) > (self.start.first_epoch, 0)
            has_changed = has_begun and weights != weights_at(*self.log.at(self.start.first_epoch, 0), names, unramped)
            whole_steps = (
                has_changed or any(self.mix.uses) or (has_begun and self.log.has_whole_steps(epoch, sample - 1))
            )
        return self.log.note(epoch, sample, schedule, self.turns, self.reading.size(self.turns[0]), whole_steps)

    def _samples(self, epoch: int, samples_read: int, state: Any) -> Iterator[Any]:
        """Yield an epoch's samples after `samples_read`, each read under its own seed and its step's ramps."""
        seed_epoch(self.key, epoch)
        with self.attributes.at(*self.log.at(epoch, samples_read)):
            samples = self.reader.read(epoch, state)
        for number in itertools.count(samples_read):
            seed_sample(self.key, epoch, number)
            with self.attributes.at(*self.log.at(epoch, number)):
                sample = next(samples, _END)
            if sample is _END:
                return
            yield sample

    def _checked(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Yield the samples, and set `has_diverged` if the first few differ from those that the position recorded."""
        sketches = self.saved.get("sketches")
        for number, digest in enumerate(self.saved.get("following", [])[: self.reading.size(self.turns[0])]):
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
        return self.reader.stateful and self._state_passes_trial()

    def _state_passes_trial(self) -> bool:
        """Read a step in one child process, and the next from its state in another. True also if a child fails."""
        after = call_in_child(lambda: next(self._read_in_child(self._all_steps)).position_after, _TIMEOUT_SECONDS)
        self.log.runs = after.get("ramps", []) if after else self.log.runs
        return after is None or self._from_state(after) in (None, (after["following"], after["own_generators"]))

    def _check_past_states(self, mix: MixReader) -> None:
        """Try the state of each stream that continues from an earlier stage, whose next samples are not recorded."""
        reading = Reading(self.key, every_turn(0), lambda turn: _DIGESTED_SAMPLES)
        for number in mix.continuing_streams():
            alone = replace(self.source, parts=[DataPart(mix.mix.members[number], None)])
            trial = Steps(alone, reading, DataPosition.start_of(0, 0), lambda *_: None)
            if trial.reader.stateful and not trial._state_passes_trial():
                log.warning(
                    "The state_dict of %s does not restore its position, so it is replayed.", mix.mix.names[number]
                )
                mix.trusts_past_states = False

    def check_state(self) -> None:
        """Fall back to a replay if the stream's state does not restore its position."""
        if not self.replays and "following" in self.saved:
            self._check_own_state()
        if self.mix and (self.replays or self.start.stream is None):
            self._check_past_states(self.mix)

    def _check_own_state(self) -> None:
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
        def read_turn() -> tuple[list[Any], int]:
            self._note_values(epoch, samples_read)
            size = self.reading.size(self.turns[0])
            return list(itertools.islice(samples, size)), size

        self.has_generators = None
        step, size = read_turn()
        if len(step) < size and samples_read == 0:
            raise StagewiseError(
                f"In epoch {epoch}, the training stream or a shard of it ended after {len(step)} samples, which is "
                f"less than one step of {size}. Lower loader.batch_size, and let __iter__ start again after it has "
                "run out."
            )
        while len(step) == size:
            samples_read += size
            state = self.reader.state() if self.reader.stateful else None
            members = self.mix.progress() if self.mix else None
            data = self.prepare(step, epoch, samples_read, self.turns[0])
            self.turns = self.turns[1:]
            step, size = read_turn()  # only the next step tells whether this is the last
            after = StreamPosition(
                epoch=epoch,
                samples=samples_read,
                state=state,
                following=_digests(step),
                sketches=[sketch_of(sample) for sample in step[:_DIGESTED_SAMPLES]],
                own_generators=self._digest_of_generators(),
                read_ahead=size,
            )
            left: int | None = len(step)
            if self.log.runs:
                after["ramps"] = self.log.runs
            if self.mix and members:
                after["members"], length = members, self.mix.mix.samples_per_epoch
                left = length and length - samples_read
                self.has_diverged |= self.mix.has_diverged
                self.mix.has_diverged = False
            has_diverged, self.has_diverged = self.has_diverged, False
            yield Step(data, len(step) < size, _Opaque(after), has_diverged, left)


def _digests(step: list[Any]) -> list[int]:
    return [sample_digest(sample) for sample in step[:_DIGESTED_SAMPLES]]
