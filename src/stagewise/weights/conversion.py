"""Any checkpoint to safetensors, and a stage's checkpoint to the files that others use."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stagewise import secret_values
from stagewise.checkpoints.checksums import verified_result
from stagewise.config.schema.value_types import FLOAT_TYPES
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.job_context import JobContext
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES, Stage
from stagewise.store import atomic
from stagewise.weights import side_files
from stagewise.weights.formats import extra_state, safetensors_writer
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.envelopes import raw_entry, weights_in
from stagewise.weights.formats.stored_tensors import StoredTensor
from stagewise.weights.loading.quantized import refuse_quantized
from stagewise.weights.pretrained_folders import DoesNotOpen, PretrainedPart, finish_folder, pretrained_part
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
    part = pretrained_part(checkpoint, submodule) if path.suffix != ".safetensors" else None
    tensors, states = _tensors(checkpoint, part.envelope if part and key is None else key, submodule)
    if dtype:  # as wider floats, nothing would show any more that they need their scales
        try:
            refuse_quantized({name: tensor for name, tensor in tensors.items() if "float" in tensor.dtype}, tensors)
        except StagewiseError as error:
            raise StagewiseError(f"{source} {error}") from None
    metadata = {**_metadata(checkpoint, secret_values.hide(str(source))), **states}
    if path.suffix != ".safetensors":
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise StagewiseError(f"{path} exists. Name a .safetensors file, or a folder that is new or empty.")
        with atomic.new_folder(path) as temporary:
            _fill_folder(checkpoint, part, tensors, temporary, metadata, dtype, shard_mb)
    elif shard_mb:
        raise StagewiseError(f"Shards need a folder, but {path} names a file.")
    else:
        safetensors_writer.write_file(tensors, path, metadata, dtype)
    return len(tensors)


def convert_stage(job: JobContext) -> None:
    """Write a finished stage's model.safetensors, and huggingface/ and adapter/ for a model that has such parts."""
    checkpoint = open_checkpoint(verified_result(job.folder))
    job.folder.remove_conversion()
    tensors, states = _tensors(checkpoint, None, None)
    safetensors_writer.write_file(tensors, job.output, {**_stage_metadata(checkpoint, job.stage), **states}, None)
    log.info("Wrote %d tensors to %s.", len(tensors), job.output)
    _write_adapter(job, checkpoint)
    with _tolerating_failure(job, "The stage gets no huggingface/."):
        _write_hugging_face(job, checkpoint)
    side_files.stamp_conversion(job.folder, job.stage)


@contextmanager
def _tolerating_failure(job: JobContext, consequence: str) -> Iterator[None]:
    """A model that `from_pretrained` cannot open fails its rule only where the config counts on that."""
    try:
        yield
    except DoesNotOpen as error:
        if job.stage.settings.export.tokenizer or job.stage.settings.adapter:
            raise
        log.warning("%s %s", consequence, error)


def _write_adapter(job: JobContext, checkpoint: CheckpointFile) -> None:
    adapters = raw_entry(checkpoint).get("adapters") or {}
    adapter = adapters.get(_adapted_path(checkpoint) or job.stage.settings.export.submodule or "")
    if adapter is None:
        if adapters:
            log.warning("The model has several adapters. For adapter/, name one's part as export.submodule.")
        return
    with atomic.new_folder(job.folder.adapter) as temporary:
        safetensors_writer.write_file(adapter["weights"], temporary / ADAPTER_FILES[0], {}, None)
        atomic.write_text(temporary / ADAPTER_CONFIG, adapter["config"])
    log.info("PeftModel.from_pretrained takes %s.", job.folder.adapter)


def _adapted_path(checkpoint: CheckpointFile) -> str | None:
    """The path of the only part that has an adapter."""
    paths = list(raw_entry(checkpoint).get("adapters") or ())
    return paths[0] if len(paths) == 1 else None


def _write_hugging_face(job: JobContext, checkpoint: CheckpointFile) -> None:
    """It holds the whole model if that is of Hugging Face's, and else the part that is exported or adapted."""
    settings = job.stage.settings.export
    paths = (None, settings.submodule, _adapted_path(checkpoint))
    part = next(filter(None, (pretrained_part(checkpoint, path) for path in paths)), None)
    if part is None:
        if settings.tokenizer:
            found = some_of(raw_entry(checkpoint).get("pretrained", ())) or "it has none"
            raise StagewiseError(
                f"{job.stage.where('export', 'tokenizer')} is set, but the model is none that from_pretrained opens. "
                f"Name such a part of it as export.submodule: {found}."
            )
        return
    with atomic.new_folder(job.folder.hugging_face) as temporary:
        if not part.path and (part.envelope is None or job.stage.settings.adapter):
            atomic.hard_link(job.output, temporary / job.output.name)
        else:
            tensors, _ = _tensors(checkpoint, part.envelope, part.path)
            safetensors_writer.write_folder(tensors, temporary, _stage_metadata(checkpoint, job.stage), None, None)
        part.write_configs(temporary, None)
        finish_folder(temporary, part, job)
    log.info("from_pretrained opens %s.", job.folder.hugging_face)


def export_stage(job: JobContext) -> None:
    """Write a finished stage's weights as its `export` section asks."""
    settings, checkpoint = job.stage.settings.export, open_checkpoint(verified_result(job.folder))
    part = pretrained_part(checkpoint, settings.submodule)
    tensors, states = _tensors(checkpoint, part.envelope if part else None, settings.submodule)
    metadata = {**_stage_metadata(checkpoint, job.stage), **states}
    with atomic.new_folder(job.output) as temporary:
        _fill_folder(checkpoint, part, tensors, temporary, metadata, settings.dtype, settings.shard_mb)
        if part:
            with _tolerating_failure(job, "from_pretrained does not open the export."):
                finish_folder(temporary, part, job)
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


def _fill_folder(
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
