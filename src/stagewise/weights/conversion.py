"""Converts any checkpoint to safetensors."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise import secret_values
from stagewise.config.schema.value_types import FLOAT_TYPES
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.formats import extra_state, safetensors_writer
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import UNMERGED, is_unmerged, parts_in, raw_entry, uncompiled, weights_in
from stagewise.weights.loading.quantized import refuse_quantized
from stagewise.weights.pretrained_folders import PretrainedPart, pretrained_part
from stagewise.weights.sources.fetching import open_source

log = logging.getLogger(__name__)


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    key: str | None = None,
    dtype: str | None = None,
    submodule: str | None = None,
    shard_mb: float | None = None,
) -> int:
    """Write a source's weights to a .safetensors file, or to a new folder. Returns the number of tensors."""
    path, checkpoint = Path(out), open_source(source)
    if dtype not in (None, *FLOAT_TYPES):
        raise StagewiseError(f'The dtype "{dtype}" is not one of {", ".join(FLOAT_TYPES)}.')
    if path.exists() and any(path.samefile(file) for file in checkpoint.files):
        raise StagewiseError(f"{path} is the source itself. Choose another name.")
    part = pretrained_part(checkpoint, submodule) if path.suffix != ".safetensors" else None
    tensors, states = tensors_to_write(checkpoint, part.weights_key if part and key is None else key, submodule)
    if dtype:  # after a cast, quantized floats could no longer be recognised
        try:
            refuse_quantized({name: tensor for name, tensor in tensors.items() if "float" in tensor.dtype}, tensors)
        except StagewiseError as error:
            raise StagewiseError(f"{source} {error}") from None
    metadata = {**_metadata(checkpoint, secret_values.hide(str(source))), **states}
    if path.suffix != ".safetensors":
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise StagewiseError(f"{path} exists. Name a .safetensors file, or a folder that is new or empty.")
        with atomic.new_folder(path) as temporary:
            fill_folder(checkpoint, part, tensors, temporary, metadata, dtype, shard_mb)
    elif shard_mb:
        raise StagewiseError(f"Shards need a folder, but {path} names a file.")
    else:
        safetensors_writer.write_file(tensors, path, metadata, dtype)
    return len(tensors)


def tensors_to_write(
    checkpoint: CheckpointFile, key: str | None, submodule: str | None
) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Return the tensors to write, and metadata with the non-tensor extra state and the unmerged-adapter marker."""
    weights = weights_in(checkpoint, key)
    if weights.skipped:
        log.warning("These entries are not dense tensors, and are left out: %s", some_of(weights.skipped))
    prefix = uncompiled(f"{submodule.rstrip('.')}.") if submodule else ""

    def within(entries: Mapping[str, Any]) -> dict[str, Any]:
        plain = {uncompiled(name): value for name, value in entries.items()}
        return {name.removeprefix(prefix): value for name, value in plain.items() if name.startswith(prefix)}

    tensors = within(weights.tensors)
    if not tensors:
        tops = dict.fromkeys(uncompiled(name).partition(".")[0] for name in weights.tensors)
        hint = did_you_mean(submodule, tops) or f" It has: {some_of(tops)}."
        raise StagewiseError(f'{checkpoint.path} has no submodule "{submodule}".{hint}')
    within_states, metadata = extra_state.for_safetensors(within(weights.extra_states))
    if is_unmerged(checkpoint) and (not submodule or submodule.rstrip(".") in parts_in(checkpoint, "adapters")):
        metadata.update(UNMERGED)
    return {**tensors, **within_states}, metadata


def _metadata(checkpoint: CheckpointFile, origin: str) -> dict[str, str]:
    if checkpoint.step is None:
        return {"origin": origin}
    return {"origin": origin, "step": str(checkpoint.step)}


def stage_metadata(checkpoint: CheckpointFile, stage: Stage) -> dict[str, str]:
    return {**_metadata(checkpoint, f"stage:{stage.name}"), "fingerprint": stage.fingerprint}


def fill_folder(
    checkpoint: CheckpointFile,
    part: PretrainedPart | None,
    tensors: dict[str, StoredTensor],
    folder: Path,
    metadata: dict[str, str],
    dtype: str | None,
    shard_mb: float | None,
) -> None:
    safetensors_writer.write_folder(tensors, folder, metadata, dtype, int(shard_mb * 1e6) if shard_mb else None)
    if part:
        part.write_configs(folder, dtype)
    if isinstance(blocks := raw_entry(checkpoint).get("blocks"), str):
        atomic.write_text(folder / "blocks.json", blocks)
