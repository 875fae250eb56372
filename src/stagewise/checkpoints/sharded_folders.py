"""Writes a checkpoint as a folder, to which each process adds its shards with torch.distributed.checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


class TensorShard(TypedDict):
    """A process's part of a tensor: all of it, or some of its rows."""

    tensor: Tensor
    first_row: int
    whole_shape: tuple[int, ...]
    place: tuple[str, ...]  # the keys that lead to it in the checkpoint


class _ShardPlanner(dcp.DefaultSavePlanner):  # type: ignore[name-defined, misc]
    """Plans writes from plain tensors and their offsets. PyTorch's planner needs tensors on their mesh's device."""

    def __init__(self, shards: Mapping[str, TensorShard]) -> None:
        super().__init__()
        self.shards = shards

    def create_local_plan(self) -> SavePlan:
        items = [_write_item(name, shard) for name, shard in self.shards.items()]
        self.plan = SavePlan(items, planner_data={name: shard["place"] for name, shard in self.shards.items()})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.shards[write_item.index.fqn]["tensor"]


def _write_item(name: str, shard: TensorShard) -> WriteItem:
    tensor = shard["tensor"]
    corner = torch.Size([shard["first_row"], *[0] * tensor.ndim][: tensor.ndim])
    chunk = ChunkStorageMetadata(corner, tensor.shape)
    described = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size(shard["whole_shape"]))
    return WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=described)


def write_shards(
    shards: Mapping[str, TensorShard], folder: Path, rank: int, gather: Callable[[Any], list[Any]]
) -> None:
    """Write this process's shards. Every process must call this. `gather` need only reach rank 0.

    This repeats the steps of `dcp.save`, which cannot run in the background: it takes its rank from PyTorch's default
    group, which reports 0 in every process while the user's data code runs.
    """
    planner, writer = _ShardPlanner(shards), dcp.FileSystemWriter(folder)  # type: ignore[attr-defined]
    planner.set_up_planner({}, is_coordinator=rank == 0)
    writer.set_up_storage_writer(rank == 0)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    with_file_name = writer.prepare_global_plan([*[SavePlan([])] * rank, plan])[rank]
    plans, results = zip(*gather((plan, writer.write_data(with_file_name, planner).wait())), strict=True)
    if rank == 0:
        _, metadata = planner.create_global_plan(list(plans))
        writer.finish(metadata, list(results))


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    """Return the files that `write_shards` wrote on this rank."""
    return sorted(folder.glob(f"__{rank}_*.distcp")) + ([folder / ".metadata"] if rank == 0 else [])
