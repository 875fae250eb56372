"""Training batches from a sharded stream. A shard is read only by the processes that need it, in one worker each.

Each shard has its own epoch and position. The stage's epoch ends once every shard has finished that epoch.
"""

import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypedDict, cast

import torch

from stagewise.data.data_sources import DataSource, MixedStreams
from stagewise.data.loading.readers import reader_of_source
from stagewise.data.loading.stream_steps import Step, Steps, StreamPosition
from stagewise.data.loading.streamed import RowCollator, refuse_unequal_parts
from stagewise.data.loading.workers import Workers, one_thread
from stagewise.data.own_generators import reseed_for_shard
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


def _saved(position: DataPosition) -> ShardedPosition:
    return cast(ShardedPosition, position.stream or {"turn": 0, "shards": {}})


def _packed(samples: list[Any], epoch: int, samples_read: int) -> bytes:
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
        layout: ShardLayout,
        key: int,
        workers: int,
        gather: Gather,
        on_diverged: Callable[[], None],
        on_short_shard: Callable[[int], None],
    ) -> None:
        """`on_diverged` is called if a shard resumes with different samples than its position recorded.

        `on_short_shard` is called once, with a shard whose samples repeat more often than the others'.
        """
        refuse_unequal_parts(source, layout.batch)
        self.source = source
        self.layout = layout
        self.key = key
        self.count = min(workers, len(layout.local_lanes()))  # of workers
        self.gather = gather
        self.own_shards = [shard for lane in layout.local_lanes() for shard in layout.shards_of(lane)]
        self.has_state = reader_of_source(shard_of_source(source, layout.shards, self.own_shards[0]), key).stateful
        self.workers: Workers | None = None
        self.items: Iterator[dict[int, Step]] = iter(())
        self.has_short_shard = False
        self.on_short_shard = on_short_shard
        self.on_diverged = on_diverged
        self.was_changed = False  # by a hook

    def steps_in(self, epoch: int) -> int | None:
        dataset, layout = self.source.parts[0].dataset, self.layout
        if len(self.source.parts) > 1 or not (isinstance(dataset, MixedStreams) and dataset.samples_per_epoch):
            return None
        steps_of_shard = dataset.samples_per_epoch // layout.shards // layout.samples_per_lane
        return steps_of_shard * len(layout.shards_of(0)) or None

    def note_change(self, *, within_epoch: bool) -> None:
        """Shard the stream again and continue as after a resume: a hook's change does not reach existing shards."""
        self.was_changed = True
        self.close()

    def renew_workers(self) -> None:
        """Do nothing: the workers hold the shards' positions, so they must stay alive."""

    def rest_of_epoch(self, position: DataPosition) -> Iterator[StepBatches]:
        while True:
            if self.workers is None:
                self._start(position)
            steps: dict[int, Step] = {}
            for _ in range(self.count or 1):
                steps.update(next(self.items))
            before = _saved(position)
            shards = {shard: saved for shard, saved in before["shards"].items() if shard in self.own_shards}
            for shard, step in steps.items():
                epochs_done = step.position_after["epoch"] + step.ends_epoch
                shards[shard] = ShardPosition(stream=step.position_after, epochs_done=epochs_done)
            is_done = all(
                shard in shards and shards[shard]["epochs_done"] > position.epoch for shard in self.own_shards
            )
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
            after = ShardedPosition(turn=before["turn"] + 1, shards=shards)
            position = replace(position, step=position.step + 1, stream=dict(after))
            yield StepBatches(iter(self._micro_batches(steps, before["turn"])), ends_epoch, position)
            if ends_epoch:
                return

    def _start(self, position: DataPosition) -> None:
        saved, workers = _saved(position), self.count or 1
        shards = {shard: self._steps_of(shard, position) for shard in self.own_shards}
        for steps in shards.values():
            steps.check_state()
        self.collate = RowCollator(self.source)
        keys = ((turn, worker) for turn in itertools.count(saved["turn"]) for worker in range(workers))
        parts = [part for steps in shards.values() for part in steps.source.parts]
        lane_steps = _LaneSteps(self.layout, shards, workers)
        self.workers = Workers(lane_steps, keys, self.count, pin_memory=False, parts=parts, each_alone=True)
        self.items = iter(self.workers)

    def steps_from(self, position: DataPosition) -> Steps:
        """Return the steps of this process's first shard."""
        return self._steps_of(self.own_shards[0], position)

    def _steps_of(self, shard: int, position: DataPosition) -> Steps:
        key = derive_seed(self.key, "shard", shard)
        reseed(derive_seed(self.key, "divide"))  # the same for all shards, as `shard` may shuffle what it divides
        with fixed_entropy():
            source = shard_of_source(self.source, self.layout.shards, shard)
        reseed_for_shard(source, key)
        start = replace(position, stream=None)
        if saved := _saved(position)["shards"].get(shard):
            start = replace(position, epoch=saved["stream"]["epoch"], stream=dict(saved["stream"]))
        return Steps(source, reader_of_source(source, key), self.layout.samples_per_lane, key, start, _packed)

    def _micro_batches(self, steps: Mapping[int, Step], turn: int) -> list[Any]:
        by_lane = {shard % self.layout.lanes: pickle.loads(step.data) for shard, step in steps.items()}
        batches = []
        for micro in self.layout.batch.local_micro_batches:
            rows = [by_lane[lane][place] for lane, place in self.layout.places(micro)]
            with one_thread():
                batch = self.collate(rows, derive_seed(self.key, "collate", turn, micro))
            batches.append(batch)
        return batches

    def _is_far_ahead(self, shard: StreamPosition, position: DataPosition) -> bool:
        """Whether the shard, before its last step, had made too many passes for the stage's current epoch."""
        if shard["epoch"] <= position.epoch:
            return False
        size, whole_passes = self.layout.samples_per_lane, shard["epoch"] - position.first_epoch
        given = _saved(position)["turn"] // len(self.layout.shards_of(0)) * size
        in_this_pass = max(0, shard["samples"] - size)
        passes = whole_passes * given / max(1, given - in_this_pass)
        return passes > _MAX_PASS_RATIO * (position.epoch - position.first_epoch + 1)

    def whole_position(self, position: DataPosition) -> DataPosition:
        """Return the position with the shards of all processes. Every process must call this."""
        if position.stream is None:
            return position
        saved = _saved(position)
        shards = {shard: place for found in self.gather(saved["shards"]) for shard, place in found.items()}
        return replace(position, stream={"turn": saved["turn"], "shards": dict(sorted(shards.items()))})

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
            self.workers = None
