"""Writes huggingface/ and export/. Each is kept only if it loads and gives the output from training."""

import logging
from collections.abc import Mapping
from pathlib import Path

from stagewise.errors import StagewiseError, some_of
from stagewise.evaluation.adapter_export import check_merged_weights, write_adapter
from stagewise.evaluation.export_check import ExportCheck, verify_exported_values
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.conversion import fill_folder, stage_metadata, tensors_to_write
from stagewise.weights.formats import safetensors_writer
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import is_unmerged, parts_in
from stagewise.weights.loading.adapter_folders import NEEDS_MERGING
from stagewise.weights.pretrained_folders import (
    CONFIGS,
    DoesNotOpen,
    PretrainedPart,
    add_tokenizer,
    open_model,
    pretrained_part,
)

log = logging.getLogger(__name__)


def complete_conversion(
    job: JobContext, checkpoint: CheckpointFile, to_check: Mapping[str, StoredTensor] | None
) -> None:
    """Add the folders beside model.safetensors. `to_check` has that file's tensors, unless another rule checks it."""
    stage, check = job.stage, ExportCheck(job, checkpoint)
    part = _part_for_hugging_face(stage, checkpoint)
    is_checked = False
    try:
        if part:
            is_checked = _write_hugging_face(job, checkpoint, part, check) and _holds_same_weights(part, stage)
    except DoesNotOpen as error:
        _leave_out("huggingface/", error, is_needed=_needs_hugging_face(stage))
        part = None
    if to_check and not is_checked:
        _check_weights(job.output, to_check, check)
    try:
        write_adapter(job, checkpoint, check, part)
    except DoesNotOpen as error:
        _leave_out("adapter/", error, is_needed=bool(stage.settings.adapter))


def _check_weights(path: Path, tensors: Mapping[str, StoredTensor], check: ExportCheck) -> None:
    """Check that the files hold the checkpoint's weights, and that those give training's output in the user's code."""
    verify_exported_values(path, tensors)
    if check.job.stage.settings.adapter and not is_unmerged(check.checkpoint):
        check_merged_weights(check)
    else:
        check.rebuild()


def _needs_hugging_face(stage: Stage) -> bool:
    return bool(stage.settings.export.tokenizer or stage.settings.export.publish or stage.settings.adapter)


def _leave_out(what: str, error: DoesNotOpen, *, is_needed: bool) -> None:
    if is_needed:
        raise StagewiseError(f"{what} cannot be written. {error}") from None
    log.warning("The stage gets no %s. %s", what, error)


def _part_for_hugging_face(stage: Stage, checkpoint: CheckpointFile) -> PretrainedPart | None:
    """Return the whole model if it is a Hugging Face model, or else the part that is exported or adapted."""
    settings, adapted = stage.settings.export, list(parts_in(checkpoint, "adapters"))
    paths = (None, settings.submodule, *(adapted if len(adapted) == 1 else ()))
    part = next(filter(None, (pretrained_part(checkpoint, path) for path in paths)), None)
    if part is None and settings.tokenizer:
        if is_unmerged(checkpoint):
            raise StagewiseError(f"{stage.where('export', 'tokenizer')} {NEEDS_MERGING}")
        found = some_of(parts_in(checkpoint, "pretrained")) or "it has none"
        raise StagewiseError(
            f"{stage.where('export', 'tokenizer')} is set, but from_pretrained cannot open the model. "
            f"Set export.submodule to a part that it can open: {found}."
        )
    return part


def _holds_same_weights(part: PretrainedPart, stage: Stage) -> bool:
    """Whether the part's weights are those in model.safetensors."""
    return not part.path and (part.weights_key is None or bool(stage.settings.adapter))


def _write_hugging_face(job: JobContext, checkpoint: CheckpointFile, part: PretrainedPart, check: ExportCheck) -> bool:
    """Write huggingface/, and return whether its output could be compared with training's."""
    with atomic.new_folder(job.folder.hugging_face) as temporary:
        if _holds_same_weights(part, job.stage):
            atomic.hard_link(job.output, temporary / job.output.name)
        else:
            tensors, _ = tensors_to_write(checkpoint, part.weights_key, part.path)
            safetensors_writer.write_folder(tensors, temporary, stage_metadata(checkpoint, job.stage), None, None)
        part.write_configs(temporary, None)
        was_compared = _finish_folder(temporary, part, job, check)
    log.info("from_pretrained opens %s.", job.folder.hugging_face)
    return was_compared


def _finish_folder(folder: Path, part: PretrainedPart, job: JobContext, check: ExportCheck) -> bool:
    """Load a folder with weights and configs, add the tokenizer, and return whether its output was compared."""
    if part.saved["model_class"] is None and not job.stage.settings.export.tokenizer:
        return False
    check.recorded_for(part.path)  # may build the model, so do it before a second one is in memory
    model = open_model(folder, part)
    add_tokenizer(folder, part, job, model)
    return check.compare(model, part.path, "from_pretrained")


def write_export(job: JobContext, checkpoint: CheckpointFile) -> None:
    settings = job.stage.settings.export
    part, check = pretrained_part(checkpoint, settings.submodule), ExportCheck(job, checkpoint)
    tensors, states = tensors_to_write(checkpoint, part.weights_key if part else None, settings.submodule)
    metadata = {**stage_metadata(checkpoint, job.stage), **states}
    with atomic.new_folder(job.output) as temporary:
        fill_folder(checkpoint, part, tensors, temporary, metadata, settings.dtype, settings.shard_mb)
        try:
            is_checked = part is not None and _finish_folder(temporary, part, job, check)
        except DoesNotOpen as error:
            _leave_out("config.json in export/", error, is_needed=_needs_hugging_face(job.stage))
            is_checked = False
            for name in CONFIGS:
                (temporary / name).unlink(missing_ok=True)
        if not is_checked:
            _check_weights(temporary, tensors, check)
    log.info("Wrote %d tensors to %s.", len(tensors), job.output)
