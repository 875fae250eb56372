"""Any checkpoint to safetensors, and a stage's checkpoint to the files that others use."""

import logging
import os
from pathlib import Path

from stagewise.checkpoints.checksums import verified_result
from stagewise.config.schema.value_types import FLOAT_TYPES
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.job_context import JobContext
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.weights import side_files
from stagewise.weights.formats import extra_state, safetensors_writer
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.envelopes import raw_entry, weights_in
from stagewise.weights.formats.stored_tensors import StoredTensor
from stagewise.weights.loading.quantized import refuse_quantized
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
        raise StagewiseError(f'The dtype "{dtype}" is none of {", ".join(FLOAT_TYPES)}.')
    if path.exists() and any(path.samefile(file) for file in checkpoint.files):
        raise StagewiseError(f"{path} is the source itself. Choose another name.")
    tensors, states = _tensors(checkpoint, key, submodule)
    if dtype:  # as wider floats, nothing would show any more that they need their scales
        try:
            refuse_quantized({name: tensor for name, tensor in tensors.items() if "float" in tensor.dtype}, tensors)
        except StagewiseError as error:
            raise StagewiseError(f"{source} {error}") from None
    metadata = {**_metadata(checkpoint, str(source)), **states}
    if path.suffix != ".safetensors":
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise StagewiseError(f"{path} exists. Name a .safetensors file, or a folder that is new or empty.")
        _write_folder(checkpoint, tensors, path, metadata, dtype, shard_mb, whole=not submodule)
    elif shard_mb:
        raise StagewiseError(f"Shards need a folder, but {path} names a file.")
    else:
        safetensors_writer.write_file(tensors, path, metadata, dtype)
    return len(tensors)


def convert_stage(job: JobContext) -> None:
    """Write a finished stage's model.safetensors, and huggingface/ for a model of that kind."""
    checkpoint = open_checkpoint(verified_result(job.folder))
    tensors, states = _tensors(checkpoint, None, None)
    safetensors_writer.write_file(tensors, job.output, {**_stage_metadata(checkpoint, job.stage), **states}, None)
    log.info("Wrote %d tensors to %s.", len(tensors), job.output)
    if side_files.write_hugging_face(job.folder, checkpoint):
        log.info("from_pretrained opens %s.", job.folder.hugging_face)


def export_stage(job: JobContext) -> None:
    """Write a finished stage's weights as its `export` section asks."""
    settings, checkpoint = job.stage.settings.export, open_checkpoint(verified_result(job.folder))
    tensors, states = _tensors(checkpoint, None, settings.submodule)
    metadata = {**_stage_metadata(checkpoint, job.stage), **states}
    is_whole = not settings.submodule
    _write_folder(checkpoint, tensors, job.output, metadata, settings.dtype, settings.shard_mb, whole=is_whole)
    log.info("Wrote %d tensors to %s.", len(tensors), job.output)


def _tensors(
    checkpoint: CheckpointFile, key: str | None, submodule: str | None
) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors to write, and the metadata that holds the rest of the modules' extra states."""
    weights = weights_in(checkpoint, key)
    if weights.skipped:
        log.warning("These entries are no dense tensors, and are left out: %s", some_of(weights.skipped))
    prefix = f"{submodule.rstrip('.')}." if submodule else ""
    tensors = {name.removeprefix(prefix): value for name, value in weights.tensors.items() if name.startswith(prefix)}
    if not tensors:
        tops = dict.fromkeys(name.partition(".")[0] for name in weights.tensors)
        hint = did_you_mean(submodule, tops) or f" It has: {some_of(tops)}."
        raise StagewiseError(f'{checkpoint.path} has no submodule "{submodule}".{hint}')
    states = {
        name.removeprefix(prefix): state for name, state in weights.extra_states.items() if name.startswith(prefix)
    }
    within_states, metadata = extra_state.for_safetensors(states)
    return {**tensors, **within_states}, metadata


def _metadata(checkpoint: CheckpointFile, origin: str) -> dict[str, str]:
    if checkpoint.step is None:
        return {"origin": origin}
    return {"origin": origin, "step": str(checkpoint.step)}


def _stage_metadata(checkpoint: CheckpointFile, stage: Stage) -> dict[str, str]:
    return {**_metadata(checkpoint, f"stage:{stage.name}"), "fingerprint": stage.fingerprint}


def _write_folder(
    checkpoint: CheckpointFile,
    tensors: dict[str, StoredTensor],
    path: Path,
    metadata: dict[str, str],
    dtype: str | None,
    shard_mb: float | None,
    *,
    whole: bool,
) -> None:
    with atomic.new_folder(path) as temporary:
        safetensors_writer.write_folder(tensors, temporary, metadata, dtype, int(shard_mb * 1e6) if shard_mb else None)
        if whole:  # a part of a model does not fit its config
            for name, text in side_files.hugging_face_files(checkpoint, dtype).items():
                atomic.write_text(temporary / name, text)
        if isinstance(blocks := raw_entry(checkpoint).get("blocks"), str):
            atomic.write_text(temporary / "blocks.json", blocks)
