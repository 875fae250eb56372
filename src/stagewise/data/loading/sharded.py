"""Training batches from a sharded stream. A shard is read only by the processes that need it, in one worker each.

Each shard has its own epoch and position. The stage's epoch ends once every shard has finished that epoch.
"""

import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NotRequired, TypedDict, cast

import torch

from stagewise.data.data_sources import DataSource, MixedStreams
from stagewise.data.loading.loading_plan import LoadingPlan
from stagewise.data.loading.mix_reader import reader_of_source
from stagewise.data.loading.stream_steps import Reading, Step, Steps, StreamPosition, every_turn
from stagewise.data.loading.streamed import RowCollator, refuse_unequal_parts
from stagewise.data.loading.workers import Workers, one_thread
from stagewise.data.own_generators import reseed_for_shard
from stagewise.data.past_data import Uses, shard_key
from stagewise.data.position import DataPosition, StepBatches
from stagewise.data.seeds import derive_seed, fixed_entropy, reseed
from stagewise.data.shards import ShardLayout, shard_of_source
from stagewise.nested import tree_map

_MAX_PASS_RATIO = 1.01  # the ratio of a shard's passes to the slowest shard's

Gather = Callable[[Any], list[Any]]
"""Gathers a value from all processes."""


class ShardPosition(TypedDict):
    stream: StreamPosition
    epochs_done: int


class ShardedPosition(TypedDict):
    """The position of all shards after a step. Checkpoints store these keys."""

    turn: int  # the number of steps taken so far
    shards: dict[int, ShardPosition]  # during training, only those of this process
    samples: NotRequired[int]  # in those steps
    batch_size: NotRequired[int]  # of the last of them
    slack: NotRequired[int]  # how many samples changes of the batch size may have put a shard ahead


def _saved(position: DataPosition) -> ShardedPosition:
    return cast(ShardedPosition, position.stream or {"turn": 0, "shards": {}})


def _packed(samples: list[Any], *_: int) -> bytes:
    """Pickle the samples. Sent from a worker as tensors, each would hold a file descriptor open."""
    return pickle.dumps(tree_map(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, samples))


class _LaneSteps:
    """Maps (turn, worker) to the next samples of each lane that the worker reads."""

    def __init__(self, layout: ShardLayout, shards: Mapping[int, Steps], workers: int) -> None:
        self.layout = layout
        self.shards = shards
        self.lanes = [layout.local_lanes()[worker::workers] for worker in range(workers)]
        self.running: dict[int, Iterator[Step]] = {}  # by shard
        self.worker: int | None = None

    def __getitem__(self, key: tuple[int, int]) -> dict[int, Step]:
        """Return the next step's samples, by shard."""
        turn, worker = key
        assert self.worker in (None, worker)  # PyTorch assigns keys to workers round-robin
        self.worker = worker
        steps = {}
        for lane in self.lanes[worker]:
            shards = self.layout.shards_of(lane)
            shard = shards[turn % len(shards)]
            if shard not in self.running:
                self.running[shard] = iter(self.shards[shard])
            steps[shard] = next(self.running[shard])
        return steps


class ShardedBatches:
    """Gets a step's samples from the workers and collates them here, as a micro-batch may span several workers."""

    def __init__(
        self,
        source: DataSource,
        plan: LoadingPlan,
        shards: int,
        workers: int,
        gather: Gather,
        on_diverged: Callable[[], None],
        on_short_shard: Callable[[int], None],
    ) -> None:
        """`on_diverged` is called if a shard resumes with different samples than its position recorded.

        `on_short_shard` is called once, with a shard whose samples repeat more often than the others'.
        """
        refuse_unequal_parts(source, plan.layouts(0))
        self.source = source
        self.plan = plan
        self.key = plan.key
        self.layout = ShardLayout(plan.layouts(0), shards)
        self.max_workers = workers
        self.gather = gather
        self.has_state = reader_of_source(shard_of_source(source, shards, self.own_shards[0]), plan.key).stateful
        self.workers: Workers | None = None
        self.items: Iterator[dict[int, Step]] = iter(())
        self.has_short_shard = False
        self.on_short_shard = on_short_shard
        self.on_diverged = on_diverged
        self.was_changed = False  # by a hook

    @property
    def count(self) -> int:
        """The number of workers."""
        return min(self.max_workers, len(self.layout.local_lanes()))

    @property
    def own_shards(self) -> list[int]:
        return [shard for lane in self.layout.local_lanes() for shard in self.layout.shards_of(lane)]

    def steps_in(self, position: DataPosition, batch_size: int) -> int | None:
        samples, shards = self.samples_in(position.epoch), self.layout.shards
        lanes = math.gcd(batch_size, shards)
        steps = (samples or 0) // shards // (batch_size // lanes) * (shards // lanes)
        return position.steps_in_epoch(steps * batch_size, batch_size) if steps else None

    def samples_in(self, epoch: int) -> int | None:
        dataset = self.source.parts[0].dataset
        return dataset.samples_per_epoch if len(self.source.parts) == 1 and isinstance(dataset, MixedStreams) else None

    def note_change(self, *, within_epoch: bool) -> None:
        """Shard the stream again and continue as after a resume: a hook's change does not reach existing shards."""
        self.was_changed = True
        self.close()

    def renew_workers(self) -> None:
        """Do nothing: the workers hold the shards' positions, so they must stay alive."""

    def rest_of_epoch(self, position: DataPosition, first_turn: int) -> Iterator[StepBatches]:
        for turn in itertools.count(first_turn):
            if (layout := self.plan.layouts(turn)) != self.layout.batch:  # the processes now read other shards
                self.close()
                position, self.layout = self.whole_position(position), replace(self.layout, batch=layout)
            if self.workers is None:
                self._start(position, turn)
            steps: dict[int, Step] = {}
            for _ in range(self.running_workers):
                steps.update(next(self.items))
            before, own_shards = _saved(position), self.running_shards
            shards = {shard: saved for shard, saved in before["shards"].items() if shard in own_shards}
            for shard, step in steps.items():
                epochs_done = step.position_after["epoch"] + step.ends_epoch
                shards[shard] = ShardPosition(stream=step.position_after, epochs_done=epochs_done)
            is_done = all(shard in shards and shards[shard]["epochs_done"] > position.epoch for shard in own_shards)
            has_diverged = any(step.has_diverged for step in steps.values())
            short = [shard for shard, step in steps.items() if self._is_far_ahead(step.position_after, position)]
            are_done, have_diverged, are_short = zip(*self.gather((is_done, has_diverged, short)), strict=True)
            if any(are_short) and not self.has_short_shard:
                self.has_short_shard = True
                self.on_short_shard(min(itertools.chain(*are_short)))
            # After a hook's change, different samples are expected, and the shards' states are still valid.
            if any(have_diverged) and not (self.was_changed and self.has_state):
                self.on_diverged()
            ends_epoch = all(are_done)
            after = self._after_step(before, shards)
            samples = position.samples + layout.batch_size
            position = replace(position, step=position.step + 1, samples=samples, stream=dict(after))
            yield StepBatches(iter(self._micro_batches(steps, before["turn"], turn)), ends_epoch, position, layout)
            if ends_epoch:
                return

    def _after_step(self, before: ShardedPosition, shards: dict[int, ShardPosition]) -> ShardedPosition:
        batch_size = self.layout.batch.batch_size
        last_size = before.get("batch_size", batch_size)
        slack = before.get("slack", 0) + (batch_size + last_size if batch_size != last_size else 0)
        samples = before.get("samples", before["turn"] * batch_size) + batch_size
        return ShardedPosition(
            turn=before["turn"] + 1, shards=shards, samples=samples, batch_size=batch_size, slack=slack
        )

    def _start(self, position: DataPosition, turn: int) -> None:
        saved, workers = _saved(position), self.count or 1
        self.running_workers, self.running_shards = workers, set(self.own_shards)
        shards = {shard: self._steps_of(shard, position, turn, self.plan.uses) for shard in self.own_shards}
        for steps in shards.values():
            steps.check_state()
        self.collate = RowCollator(self.source, self.plan.schedule)
        keys = ((turn, worker) for turn in itertools.count(saved["turn"]) for worker in range(workers))
        parts = [part for steps in shards.values() for part in steps.source.parts]
        lane_steps = _LaneSteps(self.layout, shards, workers)
        self.workers = Workers(lane_steps, keys, self.count, pin_memory=False, parts=parts, each_alone=True)
        self.items = iter(self.workers)

    def steps_from(self, position: DataPosition, turn: int, *, from_beginning: bool = False) -> Steps:
        """Return the steps of this process's first shard."""
        return self._steps_of(self.own_shards[0], position, turn, [] if from_beginning else self.plan.uses)

    def _steps_of(self, shard: int, position: DataPosition, turn: int, uses: list[Uses]) -> Steps:
        layout, division_key = self.layout, self.plan.division_key
        reseed(derive_seed(division_key, "divide"))  # the same for all shards, as `shard` may shuffle what it divides
        with fixed_entropy():
            source = shard_of_source(self.source, layout.shards, shard)
        reseed_for_shard(source, shard_key(division_key, shard))
        start = replace(position, stream=None)
        if saved := _saved(position)["shards"].get(shard):
            start = replace(position, epoch=saved["stream"]["epoch"], stream=dict(saved["stream"]))
        stride = layout.shards // layout.lanes  # a lane's shards take turns
        turns = every_turn(turn + (shard // layout.lanes - _saved(position)["turn"]) % stride, stride)
        key, size = shard_key(self.key, shard), layout.samples_per_lane
        reading = Reading(key, turns, lambda turn: size, self.plan.schedule, uses, (shard, layout.shards))
        return Steps(source, reading, start, _packed)

    def _micro_batches(self, steps: Mapping[int, Step], steps_taken: int, turn: int) -> list[Any]:
        by_lane = {shard % self.layout.lanes: pickle.loads(step.data) for shard, step in steps.items()}
        batches = []
        for micro in self.layout.batch.local_micro_batches:
            rows = [by_lane[lane][place] for lane, place in self.layout.places(micro)]
            with one_thread():
                batch = self.collate(rows, derive_seed(self.key, "collate", steps_taken, micro), turn)
            batches.append(batch)
        return batches

    def _is_far_ahead(self, shard: StreamPosition, position: DataPosition) -> bool:
        """Whether the shard, before its last step, had made too many passes for the stage's current epoch."""
        if shard["epoch"] <= position.epoch:
            return False
        size, whole_passes = self.layout.samples_per_lane, shard["epoch"] - position.first_epoch
        counts = self._after_step(_saved(position), {})
        given = (counts["samples"] - counts["batch_size"]) // (size * self.layout.shards) * size
        in_this_pass = max(0, shard["samples"] - size - counts["slack"])
        passes = whole_passes * given / max(1, given - in_this_pass)
        return passes > _MAX_PASS_RATIO * (position.epoch - position.first_epoch + 1)

    def whole_position(self, position: DataPosition) -> DataPosition:
        """Return the position with the shards of all processes. Every process must call this."""
        if position.stream is None:
            return position
        saved = _saved(position)
        shards = {shard: place for found in self.gather(saved["shards"]) for shard, place in found.items()}
        return replace(position, stream={**saved, "shards": dict(sorted(shards.items()))})

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
            self.workers = None
