"""Saves a checkpoint that is sharded across ranks, under `fsdp` and `zero`."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.checkpoints import checksums, opening, retention, sharded_folders
from stagewise.checkpoints.sharded_folders import TensorShard
from stagewise.checkpoints.storage import join_shards, save_checkpoint
from stagewise.file_digests import file_digest
from stagewise.nested import children, tree_map
from stagewise.store import atomic
from stagewise.training.control.loss_watch import count_non_finite
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.sharded_tensors import is_sharded, local, rows_of_rank, whole

_SHARDS = "shares"
Place = tuple[str, ...]


class ShardWriter:
    """Each rank has one. Under `zero`, the shards are joined right away, so that a checkpoint is a single file."""

    def __init__(self, process_group: ProcessGroup, *, is_fsdp: bool) -> None:
        self.process_group = process_group.with_own_channel()  # as `write` runs concurrently with training
        self.is_fsdp = is_fsdp

    def own_part(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return what this rank writes: its shards, and the checkpoint with placeholders in their place."""
        shards: dict[str, TensorShard] = {}
        names: dict[Any, str] = {}  # so that tied weights are stored once

        def with_placeholders(value: Any, place: Place) -> Any:
            if isinstance(value, dict | list):
                copied = tree_map(lambda leaf: leaf, value) if not place else value
                for key, item in list(children(copied)):
                    copied[key] = with_placeholders(item, (*place, str(key)))
                return copied
            if type(value) is tuple:
                return tuple(with_placeholders(list(value), place))
            if not self._is_shard(value, place):
                return whole(value)
            rows = local(value)
            identity = id(rows.untyped_storage()), rows.storage_offset(), value.shape, rows.stride()
            if identity not in names:
                names[identity] = ".".join(place)
                if is_sharded(value) or not self.is_fsdp or self.process_group.rank == 0:
                    first_row = rows_of_rank(value).start if is_sharded(value) else 0
                    shard = TensorShard(tensor=rows, first_row=first_row, whole_shape=tuple(value.shape), place=place)
                    if rows.numel():
                        shards[names[identity]] = shard
            return opening.placeholder(names[identity])

        outline = with_placeholders(checkpoint, ())
        if self.process_group.rank:
            outline = {key: outline[key] for key in ("global_step", "optimizer_states")}
        return {**outline, _SHARDS: shards}

    def _is_shard(self, value: Any, place: Place) -> bool:
        if is_sharded(value):
            return bool(value.placements[0].is_shard(0))
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized or not value.numel():
            return False
        if self.is_fsdp:  # so that PyTorch's own tools find the whole state dict
            return place[0] == "state_dict" and len(place) == 2 and not place[1].endswith("_extra_state")
        return place[0] == "optimizer_states" and place[2] == "state" and value.ndim > 0

    def write(
        self, part: dict[str, Any], path: Path, *, keep: bool, check: Callable[[Mapping[str, int]], bool] | None = None
    ) -> None:
        """Write the checkpoint. All ranks call this.

        On rank 0, `check` gets the number of non-finite values in each weight, and returns whether to write.
        """
        outline = {key: value for key, value in part.items() if key != _SHARDS}
        shards: dict[str, TensorShard] = part[_SHARDS]
        weights = {one["place"][1]: one["tensor"] for one in shards.values() if one["place"][0] == "state_dict"}
        counts = self.process_group.gather(count_non_finite(weights))
        if not self.process_group.from_rank(0, lambda: check is None or check(sum(map(Counter, counts), Counter()))):
            return
        if not self.is_fsdp:
            self._join_optimizer_states(outline)
        temporary = atomic.shared_temporary_name(path)
        with atomic.writing(path):
            sharded_folders.write_shards(shards, temporary, self.process_group.rank, self.process_group.gather)
            files = sharded_folders.files_of_rank(temporary, self.process_group.rank) if self.is_fsdp else []
            by_rank = self.process_group.gather({file.name: file_digest(file) for file in files})
            if self.process_group.rank == 0:
                self._complete(outline, temporary, {name: one for own in by_rank for name, one in own.items()}, keep)
                self._put_in_place(temporary, path)

    def _join_optimizer_states(self, outline: dict[str, Any]) -> None:
        own = [saved["state"] for saved in outline["optimizer_states"]]
        by_rank = self.process_group.gather(tree_map(lambda one: one.cpu() if torch.is_tensor(one) else one, own))
        for saved, states in zip(outline["optimizer_states"], zip(*by_rank, strict=True), strict=True):
            saved["state"] = dict(sorted((item for state in states for item in state.items()), key=lambda one: one[0]))

    def _complete(self, outline: dict[str, Any], folder: Path, digests: dict[str, str], keep: bool) -> None:
        for name in digests:
            atomic.wait_until_visible(folder / name)
        save_checkpoint(outline, folder / opening.OUTLINE)
        digests[opening.OUTLINE] = file_digest(folder / opening.OUTLINE)
        checksums.write_folder_checksums(folder, outline["global_step"], keep, digests)

    def _put_in_place(self, folder: Path, path: Path) -> None:
        with retention.replacing_checkpoint(path, for_folder=self.is_fsdp):
            if self.is_fsdp:
                folder.rename(path)
                atomic.sync(path.parent)
            else:
                join_shards(folder, path)
                atomic.remove(folder)
