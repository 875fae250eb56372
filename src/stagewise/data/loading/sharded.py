"""Training batches from a stream's shards, each of which only the process that needs it reads, in one of its workers.

Each shard goes through epochs of its own, and has its own position. The stage's epoch ends once all shards have
ended theirs.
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

_TOLERATED_LEAD = 1.01  # of a shard's passes over those of the slowest

Gather = Callable[[Any], list[Any]]
"""From a value of this process to those of all."""


class ShardPosition(TypedDict):
    stream: StreamPosition
    epochs_done: int


class ShardedPosition(TypedDict):
    """Where all shards stand after a step. Checkpoints store these keys."""

    turn: int  # the steps taken from them so far
    shards: dict[int, ShardPosition]  # during training, only those of this process


def _saved(position: DataPosition) -> ShardedPosition:
    return cast(ShardedPosition, position.stream or {"turn": 0, "shards": {}})


def _packed(samples: list[Any], epoch: int, samples_read: int) -> bytes:
    """Samples as bytes. As tensors, each would hold a file open on its way from the worker."""
    return pickle.dumps(tree_map(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, samples))


class _LaneSteps:
    """For a turn and a worker's number, the next samples of each lane that this worker reads."""

    def __init__(self, layout: ShardLayout, shards: Mapping[int, Steps], workers: int) -> None:
        self.layout = layout
        self.shards = shards
        self.lanes = [layout.local_lanes()[worker::workers] for worker in range(workers)]
        self.running: dict[int, Iterator[Step]] = {}  # by shard
        self.worker: int | None = None

    def __getitem__(self, key: tuple[int, int]) -> dict[int, Step]:
        """By shard."""
        turn, worker = key
        assert self.worker in (None, worker)  # PyTorch deals the keys out to its workers in turn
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
    """Gets a step's samples from the workers, and collates them in this process, as a micro-batch may need several."""

    def __init__(
        self,
        source: DataSource,
        layout: ShardLayout,
        key: int,
        workers: int,
        gather: Gather,
        on_astray: Callable[[], None],
        on_short_shard: Callable[[int], None],
    ) -> None:
        """`on_astray` is called if a shard does not go on with the samples that were to follow its position.

        `on_short_shard` is called once, with a shard whose samples come more often than those of others.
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
        self.on_astray = on_astray
        self.was_changed = False  # by a hook

    def steps_in(self, epoch: int) -> int | None:
        dataset, layout = self.source.parts[0].dataset, self.layout
        if len(self.source.parts) > 1 or not (isinstance(dataset, MixedStreams) and dataset.samples_per_epoch):
            return None
        steps_of_shard = dataset.samples_per_epoch // layout.shards // layout.samples_per_lane
        return steps_of_shard * len(layout.shards_of(0)) or None

    def note_change(self, *, within_epoch: bool) -> None:
        """Divide the stream anew and read on, as after a resume: a hook has changed it, and not its shards."""
        self.was_changed = True
        self.close()

    def renew_workers(self) -> None:
        """Does nothing. The workers hold the shards' positions, and so stay."""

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
            is_astray = any(step.is_astray for step in steps.values())
            short = [shard for shard, step in steps.items() if self._is_far_ahead(step.position_after, position)]
            are_done, are_astray, are_short = zip(*self.gather((is_done, is_astray, short)), strict=True)
            if any(are_short) and not self.has_short_shard:
                self.has_short_shard = True
                self.on_short_shard(min(itertools.chain(*are_short)))
            # After a hook's change, the samples are to differ, and the shards' states still say where they stand.
            if any(are_astray) and not (self.was_changed and self.has_state):
                self.on_astray()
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
        """Those of this process's first shard."""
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
        """Whether, before its last step, the shard had made more passes than are tolerated in the stage's epoch."""
        if shard["epoch"] <= position.epoch:
            return False
        size, whole_passes = self.layout.samples_per_lane, shard["epoch"] - position.first_epoch
        given = _saved(position)["turn"] // len(self.layout.shards_of(0)) * size
        in_this_pass = max(0, shard["samples"] - size)
        passes = whole_passes * given / max(1, given - in_this_pass)
        return passes > _TOLERATED_LEAD * (position.epoch - position.first_epoch + 1)

    def whole_position(self, position: DataPosition) -> DataPosition:
        """The position with the shards of all processes, which must all call this."""
        if position.stream is None:
            return position
        saved = _saved(position)
        shards = {shard: place for found in self.gather(saved["shards"]) for shard, place in found.items()}
        return replace(position, stream={"turn": saved["turn"], "shards": dict(sorted(shards.items()))})

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
            self.workers = None
