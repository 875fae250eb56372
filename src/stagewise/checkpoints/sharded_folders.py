"""Writes a checkpoint as a folder, to which each process adds its shares with torch.distributed.checkpoint."""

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
    """Takes plain tensors with their places. PyTorch's own planner would want them on the device of their mesh."""

    def __init__(self, shares: Mapping[str, TensorShard]) -> None:
        super().__init__()
        self.shares = shares

    def create_local_plan(self) -> SavePlan:
        items = [_write_item(name, share) for name, share in self.shares.items()]
        self.plan = SavePlan(items, planner_data={name: share["place"] for name, share in self.shares.items()})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.shares[write_item.index.fqn]["tensor"]


def _write_item(name: str, share: TensorShard) -> WriteItem:
    tensor = share["tensor"]
    corner = torch.Size([share["first_row"], *[0] * tensor.ndim][: tensor.ndim])
    chunk = ChunkStorageMetadata(corner, tensor.shape)
    described = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size(share["whole_shape"]))
    return WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=described)


def write_shards(
    shares: Mapping[str, TensorShard], folder: Path, rank: int, gather: Callable[[Any], list[Any]]
) -> None:
    """All processes call this.

    These are the steps of `dcp.save`. That function asks PyTorch's default group for its rank, which says 0 in
    every process while the user's data code runs, and so cannot work in the background.
    """
    planner, writer = _ShardPlanner(shares), dcp.FileSystemWriter(folder)  # type: ignore[attr-defined]
    planner.set_up_planner({}, is_coordinator=rank == 0)
    writer.set_up_storage_writer(rank == 0)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    with_file_name = writer.prepare_global_plan([plan] * (rank + 1))[rank]
    plans, results = zip(*gather((plan, writer.write_data(with_file_name, planner).wait())), strict=True)
    if rank == 0:
        _, metadata = planner.create_global_plan(list(plans))
        writer.finish(metadata, list(results))


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    """Those that `write_shards` has written in that process."""
    return sorted(folder.glob(f"__{rank}_*.distcp")) + ([folder / ".metadata"] if rank == 0 else [])
