"""Divides a training stream into shards, and a step's samples among the shards."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import Subset

from stagewise.data import orders
from stagewise.data.data_sources import DataPart, DataSource, MixedStreams, is_stream, member_datasets
from stagewise.data.hugging_face import is_hugging_face_stream, shuffle_buffers
from stagewise.data.position import BatchLayout
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class ShardLayout:
    """Assigns a step's samples to shards, in a way that depends only on the batch size and the number of shards.

    A step takes the same number of samples from each lane: one shard, or several that are read round-robin. Lanes are
    grouped so that each group fills whole micro-batches. Micro-batches are taken from the groups round-robin and
    assigned to processes round-robin, so each process reads the same few lanes in every step.
    """

    batch: BatchLayout
    shards: int

    @property
    def lanes(self) -> int:
        return math.gcd(self.batch.batch_size, self.shards)

    @property
    def samples_per_lane(self) -> int:
        return self.batch.batch_size // self.lanes

    def shards_of(self, lane: int) -> range:
        return range(lane, self.shards, self.lanes)

    def places(self, micro: int) -> list[tuple[int, int]]:
        """Return, for each sample of a micro-batch, its lane and its index among that lane's samples in the step."""
        size = self.batch.micro_batch_size
        group_size = math.lcm(size, self.samples_per_lane)
        piece, group = divmod(micro, self.batch.batch_size // group_size)
        start = group * group_size + piece * size
        return [divmod(slot, self.samples_per_lane) for slot in range(start, start + size)]

    def local_lanes(self) -> list[int]:
        """The lanes that this process reads."""
        return sorted({lane for micro in self.batch.local_micro_batches for lane, _ in self.places(micro)})


def shard_of_source(source: DataSource, count: int, index: int) -> DataSource:
    parts = [_shard_of_part(part, count, index) for part in source.parts]
    shards = {
        id(whole): shard
        for before, now in zip(source.parts, parts, strict=True)
        for whole, shard in zip(member_datasets(before.dataset), member_datasets(now.dataset), strict=True)
        if is_stream(whole)
    }
    return replace(source, parts=parts, shards=shards)


def _shard_of_part(part: DataPart, count: int, index: int) -> DataPart:
    if part.order is None:
        shard = _shard(part.dataset, count, index)
        return replace(part, dataset=shard, mixture=part.mixture and shard)
    if not isinstance(part.order, orders.Shuffled | orders.InOrder):
        raise StagewiseError("loader.stream_shards cannot divide a dataset with weights or a sampler of its own.")
    dataset = _shard(part.dataset, count, index)
    return replace(part, dataset=dataset, order=type(part.order)(dataset))


def _shard(dataset: Any, count: int, index: int) -> Any:
    if isinstance(dataset, MixedStreams):
        members = [_shard(member, count, index) for member in dataset.members]
        return MixedStreams(
            dataset.names, members, dataset.weights, dataset.samples_per_epoch and dataset.samples_per_epoch // count
        )
    if not is_stream(dataset):
        return Subset(dataset, range(index, len(dataset), count))
    if is_hugging_face_stream(dataset):
        return _shard_of_hugging_face_stream(dataset, count, index)
    if not hasattr(dataset, "shard"):
        raise StagewiseError(
            f"loader.stream_shards is {count}, but {type(dataset).__name__} cannot be divided. Give it a method "
            "shard(num_shards, index) that returns one shard, or set stream_shards: null."
        )
    return dataset.shard(num_shards=count, index=index)


def _shard_of_hugging_face_stream(stream: Any, count: int, index: int) -> Any:
    if shuffle_buffers(stream):
        from stagewise.data.shuffle_windows import with_windows  # which imports `datasets`

        stream = with_windows(stream)
    if stream.num_shards < count:
        raise StagewiseError(
            f"loader.stream_shards is {count}, but the stream has only {stream.num_shards} file(s) to divide. Lower "
            "it, or split the stream further with more files, reshard() or to_iterable_dataset(num_shards=)."
        )
    return stream.shard(num_shards=count, index=index)
