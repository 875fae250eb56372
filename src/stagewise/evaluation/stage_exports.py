"""The rules `convert` and `export`. `convert` imports no torch for a plain model that an evaluation will check."""

import logging

from stagewise.checkpoints.checksums import verified_result
from stagewise.plan.stages import Stage
from stagewise.runtime.imports import importing_libraries
from stagewise.store.job_context import JobContext
from stagewise.weights import side_files
from stagewise.weights.conversion import stage_metadata, tensors_to_write
from stagewise.weights.formats import safetensors_writer
from stagewise.weights.formats.detection import open_checkpoint
from stagewise.weights.formats.weight_entries import raw_entry

log = logging.getLogger(__name__)


def convert_stage(job: JobContext) -> None:
    """Write a finished stage's model.safetensors, and huggingface/ and adapter/ for a model that has such parts."""
    stage, checkpoint = job.stage, open_checkpoint(verified_result(job.folder))
    job.folder.remove_conversion()
    tensors, states = tensors_to_write(checkpoint, None, None)
    safetensors_writer.write_file(tensors, job.output, {**stage_metadata(checkpoint, stage), **states}, None)
    log.info("Wrote %d tensors to %s.", len(tensors), job.output)
    has_parts = any(map(raw_entry(checkpoint).get, ("pretrained", "adapters")))
    checks_weights = not _is_checked_by_evaluation(stage)
    if has_parts or checks_weights or stage.settings.export.tokenizer:
        with importing_libraries():
            from stagewise.evaluation.checked_exports import complete_conversion
        try:
            complete_conversion(job, checkpoint, tensors if checks_weights else None)
        except BaseException:
            job.folder.remove_conversion()
            raise
    side_files.stamp_conversion(job.folder, stage)


def _is_checked_by_evaluation(stage: Stage) -> bool:
    """Whether an evaluation will check model.safetensors. None reads a merged adapter, and publishing does not wait."""
    settings = stage.settings
    is_evaluated = settings.has_split("validation") or (stage.last and settings.has_split("test"))
    is_step = stage.stops_at is not None  # a step is converted only for an evaluation
    return (is_evaluated or is_step) and not (settings.adapter or settings.export.publish)


def export_stage(job: JobContext) -> None:
    """Write a finished stage's weights as its `export` section asks."""
    with importing_libraries():
        from stagewise.evaluation.checked_exports import write_export

    write_export(job, open_checkpoint(verified_result(job.folder)))
