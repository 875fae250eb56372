"""Reads a Mix that holds a stream. Its members keep their positions across epochs, and continue from earlier stages."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from stagewise.data import orders
from stagewise.data.data_sources import DataPart, DataSource, MixedStreams, is_stream, set_epoch
from stagewise.data.loading.ramp_log import RampLog
from stagewise.data.loading.readers import Cycle, IndexReader, Reader, StreamReader, ZipReader
from stagewise.data.loading.repeatability import Sketch, are_alike, sketch_of
from stagewise.data.member_orders import Given, GivenInPasses, MemberOrder
from stagewise.data.past_data import PastData, Uses, given_by_indexed
from stagewise.data.ramped_data import DataAttributes, weights_at
from stagewise.data.seeds import derive_seed, reseed

_NOTHING = object()


def reader_for(part: DataPart, key: int) -> Reader:
    if isinstance(part.dataset, MixedStreams):
        return MixReader(part.dataset, key)
    return StreamReader(part.dataset) if part.order is None else IndexReader(part, part.order, key)


def reader_of_source(source: DataSource, key: int) -> Reader:
    readers = [reader_for(part, derive_seed(key, number)) for number, part in enumerate(source.parts)]
    return readers[0] if len(readers) == 1 else ZipReader(readers, source.mode != "min_size")


def seed_epoch(key: int, epoch: int) -> None:
    reseed(derive_seed(key, "epoch", epoch))


def seed_sample(key: int, epoch: int, number: int) -> None:
    reseed(derive_seed(key, "sample", epoch, number))


def _generator_states() -> tuple[bytes, bytes, int, bytes]:
    """The states of Python's, NumPy's and torch's global generators, in a form that is quick to compare and send."""
    of_numpy = np.random.get_state(legacy=False)["state"]
    words, position = of_numpy["key"], of_numpy["pos"]
    return (
        np.array(random.getstate()[1], np.uint32).tobytes(),
        words.tobytes(),
        position,
        torch.get_rng_state().numpy().tobytes(),
    )


def _restore_generators(states: Sequence[Any]) -> None:
    python, words, position, of_torch = states
    random.setstate((random.getstate()[0], tuple(np.frombuffer(python, np.uint32).tolist()), None))
    np.random.set_state(("MT19937", np.frombuffer(words, np.uint32), position, 0, 0.0))
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))


class MemberProgress(TypedDict):
    """How far a member has come. Checkpoints store these keys."""

    given: int  # samples, since the mixture was last changed by a stage
    passes: int
    offset: int | None  # of an indexed member, in its pass
    last: Sketch | None  # of a stream's last sample, which a replay must reach
    opened_with: Any  # the global generators' states when a stream was first opened, if another had drawn from them


class _Draws:
    """Chooses the member for each sample, by the weights that the log has for it."""

    def __init__(self, names: list[str], weights: list[float], length: int | None, key: int, log: RampLog) -> None:
        self.names, self.weights, self.length, self.key, self.log = names, weights, length, key, log
        self.choice = orders.Drawn(weights, 0)
        self.chosen_by: tuple[Any, int] = {}, 0

    def member_at(self, epoch: int, sample: int) -> int | None:
        """None at the epoch's end."""
        if self.length is not None and sample >= self.log.end_of_epoch(epoch, sample, self.length):
            return None
        if (values := self.log.at(epoch, sample)) != self.chosen_by:
            self.choice, self.chosen_by = orders.Drawn(weights_at(*values, self.names, self.weights), 0), values
        (member,) = self.choice.take(self.key, epoch, sample, sample + 1)
        return int(member)


def _past_draws(past: PastData, key: int, saved: dict[str, Any]) -> Iterator[tuple[int, int, int]]:
    """Yield the epoch, the number and the member of each sample that an earlier Mix, or a shard of it, has given."""
    members, log = past.members, RampLog(saved.get("ramps", ()))
    length = members["samples_per_epoch"] and members["samples_per_epoch"] // (past.shards or 1)
    draws = _Draws(members["names"], members["weights"], length, derive_seed(key, 0), log)
    for epoch in range(past.position.first_epoch, saved["epoch"] + 1):
        for sample in range(saved["samples"]) if epoch == saved["epoch"] else itertools.count():
            if (member := draws.member_at(epoch, sample)) is None:
                break
            yield epoch, sample, member


def given_before(uses: Uses, size: int) -> list[Given]:
    """What earlier stages have given of an indexed member."""
    given: list[Given] = []
    for past, number in uses:
        if past.position.stream is None:
            given += given_by_indexed(past, number, size)
            continue
        shards, cursors = past.shards or 1, {}
        for shard in range(shards):
            key, saved = past.stream_of(shard)
            if saved and "members" in saved:
                cursor = saved["members"][number]["passes"], saved["members"][number]["offset"]
            elif saved:
                drawn = sum(member == number for _, _, member in _past_draws(past, key, saved))
                cursor = divmod(drawn, max(1, len(range(shard, size, shards))))
            else:
                continue
            cursors[shard] = derive_seed(derive_seed(key, 0), number), cursor
        given.append(GivenInPasses(size, shards, cursors))
    return given


class _IndexedCycle:
    """Like `Cycle`, for an indexed member."""

    def __init__(self, dataset: Any, order: MemberOrder, state: Sequence[int] | None) -> None:
        self.part = DataPart(dataset, None)
        self.order = order
        self.passes, self.offset = state or order.start
        set_epoch(dataset, self.passes)

    def take(self) -> Any:
        indices, (passes, self.offset) = self.order.take((self.passes, self.offset), 1)
        if passes != self.passes:
            self.passes = passes
            set_epoch(self.part.dataset, passes)
        return self.part.samples(indices)[0]

    def state(self) -> Any:
        return self.passes, self.offset


class MixReader:
    """Draws each sample from a member chosen by weight."""

    def __init__(self, mix: MixedStreams, key: int) -> None:
        self.mix = mix
        self.key = key
        self.streams = {number: StreamReader(one) for number, one in enumerate(mix.members) if is_stream(one)}
        self.stateful = all(reader.stateful for reader in self.streams.values())
        self.begin(RampLog(), [[] for _ in mix.members], None, None)

    def begin(
        self, log: RampLog, uses: list[Uses], shard: tuple[int, int] | None, progress: list[MemberProgress] | None
    ) -> None:
        """Prepare to read. `shard` is an index and a count. `progress` goes with the state that `read` may get."""
        mix = self.mix
        self.draws = _Draws(mix.names, mix.weights, mix.samples_per_epoch, self.key, log)
        self.uses = uses
        self.shard, self.shards = shard or (0, 0)
        self.saved_progress = progress
        self.trusts_past_states = True
        self.has_diverged = False  # whether a replay of earlier stages has ended with other samples than they did
        self.cycles: dict[int, Cycle | _IndexedCycle] = {}
        self.given = [0] * len(mix.members)
        self.last: list[Any] = [_NOTHING] * len(mix.members)  # samples that have no sketch yet
        self.sketches: list[Sketch | None] = [None] * len(mix.members)
        self.opened_with: list[Any] = [None] * len(mix.members)
        self.position = 0

    def read(self, epoch: int, state: Any = None) -> Iterator[Any]:
        self.position, states = state or (0, None)
        if states:
            self.cycles = {number: self._cycle(number, saved) for number, saved in enumerate(states)}
            if self.saved_progress:
                self.given = [member["given"] for member in self.saved_progress]
                self.sketches = [member["last"] for member in self.saved_progress]
                self.opened_with = [member["opened_with"] for member in self.saved_progress]
        elif not self.cycles:
            continuing = self.continuing_streams()
            seeded = _generator_states()
            for number in (number for number in range(len(self.mix.members)) if number not in continuing):
                if number in self.streams and (states := _generator_states()) != seeded:
                    self.opened_with[number] = states
                self.cycles[number] = self._cycle(number, None)
            self.cycles.update(self._continue_streams(continuing))
        return self._samples(epoch)

    def _cycle(self, number: int, state: Any) -> Cycle | _IndexedCycle:
        if number in self.streams:
            return Cycle(self.streams[number], 0, state)
        member = self.mix.members[number]
        size = len(member.dataset if self.shards else member)
        earlier = given_before(self.uses[number], size)
        order = MemberOrder(size, derive_seed(self.key, number), earlier, self.shard, self.shards or 1)
        return _IndexedCycle(member, order, state)

    def _samples(self, epoch: int) -> Iterator[Any]:
        while (member := self.draws.member_at(epoch, self.position)) is not None:
            self.position += 1
            self.given[member] += 1
            self.last[member] = self.cycles[member].take()
            yield self.last[member]

    def state(self) -> Any:
        return self.position, [self.cycles[number].state() for number in range(len(self.cycles))]

    def progress(self) -> list[MemberProgress]:
        """Call this before the samples are collated, which may change them."""
        for number in self.streams:
            if self.last[number] is not _NOTHING:
                self.sketches[number], self.last[number] = sketch_of(self.last[number]), _NOTHING
        return [
            MemberProgress(
                given=self.given[at],
                passes=one.passes,
                offset=getattr(one, "offset", None),
                last=self.sketches[at],
                opened_with=self.opened_with[at],
            )
            for at, one in sorted(self.cycles.items())
        ]

    def continuing_streams(self) -> dict[int, Uses]:
        """By member, the earlier data that has read this shard of it."""
        read = {at: [use for use in self.uses[at] if use[0].stream_of(self.shard)[1]] for at in self.streams}
        return {number: uses for number, uses in read.items() if uses}

    def _continue_streams(self, continuing: dict[int, Uses]) -> dict[int, Cycle]:
        """Load each stream's last state. If any of them has none, replay them all, as they may share a generator."""
        states = {}
        for number, uses in continuing.items():
            past, then = uses[-1]
            saved: Any = past.stream_of(self.shard)[1]
            if saved["state"] is not None and self.streams[number].stateful and self.trusts_past_states:
                states[number] = saved["state"][1][then] if past.members["is_mix"] else (saved["epoch"], saved["state"])
        if len(states) == len(continuing):
            return {number: Cycle(self.streams[number], 0, state) for number, state in states.items()}
        cycles: dict[int, Cycle] = {}
        pasts = sorted(
            {past for uses in continuing.values() for past, _ in uses}, key=lambda past: past.position.origin
        )
        for past in pasts:
            numbers = {then: number for number, uses in continuing.items() for one, then in uses if one is past}
            self._replay(past, dict(sorted(numbers.items())), cycles)
        return cycles

    def _replay(self, past: PastData, numbers: dict[int, int], cycles: dict[int, Cycle]) -> None:
        """Read what the earlier data has read, under its seeds and ramps. `numbers` maps its members to ours."""
        key, saved = past.stream_of(self.shard)
        assert saved is not None
        log, is_mix = RampLog(saved.get("ramps", ())), past.members["is_mix"]
        attributes = {at: DataAttributes(DataSource(provider=self.mix.members[at])) for at in numbers.values()}

        def as_then(then: int, epoch: int, sample: int) -> Any:
            ramps, step = log.at(epoch, sample)
            prefix = f"data.datasets.{past.members['names'][then]}." if is_mix else "data."
            own = {"data." + name.removeprefix(prefix): one for name, one in ramps.items() if name.startswith(prefix)}
            return attributes[numbers[then]].at(own, step)

        if not is_mix:
            for epoch in range(past.position.first_epoch, saved["epoch"] + 1):
                seed_epoch(key, epoch)
                with as_then(0, epoch, 0):
                    cycle = cycles[numbers[0]] = Cycle(self.streams[numbers[0]], epoch)
                for sample in range(saved["samples"]) if epoch == saved["epoch"] else itertools.count():
                    seed_sample(key, epoch, sample)
                    with as_then(0, epoch, sample):
                        if next(cycle.samples, _NOTHING) is _NOTHING:
                            break
            return
        seed_epoch(key, past.position.first_epoch)
        for then, number in numbers.items():
            if states := "members" in saved and saved["members"][then]["opened_with"]:
                _restore_generators(states)
            with as_then(then, past.position.first_epoch, 0):
                cycles[number] = cycles.get(number) or Cycle(self.streams[number], 0)
        last = {}
        for epoch, sample, then in _past_draws(past, key, saved):
            if then in numbers:
                seed_sample(key, epoch, sample)
                with as_then(then, epoch, sample):
                    last[then] = cycles[numbers[then]].take()
        for then, found in last.items() if "members" in saved else ():
            expected = saved["members"][then]["last"]
            self.has_diverged |= expected is not None and not are_alike(tuple(expected), sketch_of(found))
