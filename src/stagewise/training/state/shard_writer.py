"""Saves a checkpoint that is sharded across ranks, under `fsdp` and `zero`."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.checkpoints import checksums, opening, retention, sharded_folders
from stagewise.checkpoints.sharded_folders import TensorShard
from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY
from stagewise.checkpoints.storage import join_shards, save_checkpoint
from stagewise.file_digests import file_digest
from stagewise.nested import children, tree_map
from stagewise.store import atomic
from stagewise.training.control.loss_watch import count_non_finite
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.sharded_tensors import is_sharded, local, rows_of_rank, whole
from stagewise.weights.loading.adapter_layers import has_adapter

_SHARDS, _AS_FOLDER = "shares", "as folder"
Place = tuple[str, ...]


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and bool(value.numel())


class ShardWriter:
    """Each rank has one. Under `zero`, each also writes some of the weights, which all of them have."""

    def __init__(self, process_group: ProcessGroup, *, is_fsdp: bool) -> None:
        self.process_group = process_group.with_own_channel()  # as `write` runs concurrently with training
        self.training_group = process_group
        self.is_fsdp = is_fsdp

    def own_part(self, checkpoint: dict[str, Any], module: nn.Module, *, is_last: bool) -> dict[str, Any]:
        """Return what this rank writes: its shards, and the checkpoint with placeholders in their place.

        Under `zero`, rank 0 joins the shards into a file if that will be the result, or is small thanks to an adapter.
        """
        as_folder = self.is_fsdp or not (is_last or has_adapter(module))
        writers = self._writers_of_weights(checkpoint, module) if as_folder and not self.is_fsdp else {}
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
            if not (place in writers or self._is_shard(value, place)):
                return whole(value)
            rows = local(value)
            identity = id(rows.untyped_storage()), rows.storage_offset(), value.shape, rows.stride()
            if identity not in names:
                names[identity] = ".".join(place)
                rank = self.process_group.rank
                if is_sharded(value) or rank == writers.get(place, 0 if self.is_fsdp else rank):
                    first_row = rows_of_rank(value).start if is_sharded(value) else 0
                    shard = TensorShard(tensor=rows, first_row=first_row, whole_shape=tuple(value.shape), place=place)
                    if rows.numel():
                        shards[names[identity]] = shard
            return opening.placeholder(names[identity])

        outline = with_placeholders(checkpoint, ())
        if self.process_group.rank:
            outline = {key: outline[key] for key in ("global_step", "optimizer_states")}
        return {**outline, _SHARDS: shards, _AS_FOLDER: as_folder}

    def _writers_of_weights(self, checkpoint: dict[str, Any], module: nn.Module) -> dict[Place, int]:
        """Choose a rank for each parameter and for its average. What a hook has put in its place stays with rank 0."""

        def choose() -> dict[Place, int]:
            prefix, loads = (
                checkpoint[ENTRY_KEY]["model_prefix"],
                [(0, rank) for rank in range(self.process_group.size)],
            )
            writers: dict[Place, int] = {}
            rank_of: dict[nn.Parameter, int] = {}
            for name, weight in module.named_parameters(remove_duplicate=False):
                saved = checkpoint["state_dict"].get(name)
                if _is_dense(saved) and saved.data_ptr() == weight.data_ptr() and saved.shape == weight.shape:
                    if weight not in rank_of:
                        load, rank_of[weight] = loads[0]
                        heapq.heapreplace(loads, (load + weight.nbytes, rank_of[weight]))
                    writers["state_dict", name] = rank_of[weight]
                    if _is_dense(checkpoint.get(EMA_KEY, {}).get(name.removeprefix(prefix))):
                        writers[EMA_KEY, name.removeprefix(prefix)] = rank_of[weight]
            return writers

        return self.training_group.from_rank(0, choose)

    def _is_shard(self, value: Any, place: Place) -> bool:
        if is_sharded(value):
            return bool(value.placements[0].is_shard(0))
        if not _is_dense(value):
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
        outline = {key: value for key, value in part.items() if key not in (_SHARDS, _AS_FOLDER)}
        shards: dict[str, TensorShard] = part[_SHARDS]
        weights = {one["place"][1]: one["tensor"] for one in shards.values() if one["place"][0] == "state_dict"}
        counts = self.process_group.gather_on_first(count_non_finite(weights))
        if not self.process_group.from_rank(0, lambda: check is None or check(sum(map(Counter, counts), Counter()))):
            return
        if not self.is_fsdp:
            self._join_optimizer_states(outline)
        temporary = atomic.shared_temporary_name(path)
        with atomic.writing(path):
            sharded_folders.write_shards(shards, temporary, self.process_group.rank, self.process_group.gather_on_first)
            files = sharded_folders.files_of_rank(temporary, self.process_group.rank) if part[_AS_FOLDER] else []
            by_rank = self.process_group.gather_on_first({file.name: file_digest(file) for file in files})
            if self.process_group.rank == 0:
                self._complete(outline, temporary, {name: one for own in by_rank for name, one in own.items()}, keep)
                self._put_in_place(temporary, path, as_folder=part[_AS_FOLDER])

    def _join_optimizer_states(self, outline: dict[str, Any]) -> None:
        own = [saved["state"] for saved in outline["optimizer_states"]]
        by_rank = self.process_group.gather_on_first(
            tree_map(lambda one: one.cpu() if torch.is_tensor(one) else one, own)
        )
        for saved, states in zip(outline["optimizer_states"], zip(*by_rank, strict=True), strict=True):
            saved["state"] = dict(sorted((item for state in states for item in state.items()), key=lambda one: one[0]))

    def _complete(self, outline: dict[str, Any], folder: Path, digests: dict[str, str], keep: bool) -> None:
        for name in digests:
            atomic.wait_until_visible(folder / name)
        save_checkpoint(outline, folder / opening.OUTLINE)
        digests[opening.OUTLINE] = file_digest(folder / opening.OUTLINE)
        checksums.write_folder_checksums(folder, outline["global_step"], keep, digests)

    def _put_in_place(self, folder: Path, path: Path, *, as_folder: bool) -> None:
        with retention.replacing_checkpoint(path, for_folder=as_folder):
            if as_folder:
                folder.rename(path)
                atomic.sync(path.parent)
            else:
                join_shards(folder, path)
                atomic.remove(folder)
