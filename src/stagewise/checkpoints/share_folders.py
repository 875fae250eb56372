"""Writes a checkpoint as a folder, to which each process adds its shares with torch.distributed.checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


class Share(TypedDict):
    """A process's part of a tensor: all of it, or some of its rows."""

    tensor: Tensor
    first_row: int
    whole_shape: tuple[int, ...]
    place: tuple[str, ...]  # the keys that lead to it in the checkpoint


class _SharePlanner(dcp.DefaultSavePlanner):  # type: ignore[name-defined, misc]
    """Takes plain tensors with their places. PyTorch's own planner would want them on the device of their mesh."""

    def __init__(self, shares: Mapping[str, Share]) -> None:
        super().__init__()
        self.shares = shares

    def create_local_plan(self) -> SavePlan:
        items = [_write_item(name, share) for name, share in self.shares.items()]
        self.plan = SavePlan(items, planner_data={name: share["place"] for name, share in self.shares.items()})
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.shares[write_item.index.fqn]["tensor"]


def _write_item(name: str, share: Share) -> WriteItem:
    tensor = share["tensor"]
    corner = torch.Size([share["first_row"], *[0] * tensor.ndim][: tensor.ndim])
    chunk = ChunkStorageMetadata(corner, tensor.shape)
    described = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size(share["whole_shape"]))
    return WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=described)


def write_shares(shares: Mapping[str, Share], folder: Path, channel: Any) -> None:
    """All processes of `channel` call this. An error in one of them is raised in all."""
    try:
        dcp.save({}, checkpoint_id=folder, planner=_SharePlanner(shares), process_group=channel)  # type: ignore[attr-defined]
    except dcp.CheckpointException as failure:  # type: ignore[attr-defined]
        error, _ = next(iter(failure.failures.values()))
        raise error from None


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    """Those that `write_shares` has written in that process."""
    return sorted(folder.glob(f"__{rank}_*.distcp")) + ([folder / ".metadata"] if rank == 0 else [])
