"""Measures a stage's model.safetensors on a whole split."""

import json
import logging
import math
from dataclasses import replace
from typing import Any

from stagewise import secret_values
from stagewise.checkpoints.checksums import read_trailer
from stagewise.config import debug_mode
from stagewise.config.schema.value_types import Split
from stagewise.config.stage_configs import EVALUATION
from stagewise.evaluation.restoring import RestoredStage, StageFiles
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.store.task_folders import refuse_damaged_inputs
from stagewise.training.lightning.divided_evaluation import run_evaluation
from stagewise.training.logs.metrics_logger import MetricsLogger
from stagewise.training.logs.user_loggers import build_loggers, closing_loggers
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.process_state import process_state_restored
from stagewise.training.validation import empty_split_error, evaluation_sets, why_not_evaluable

log = logging.getLogger(__name__)


def measure_validation(job: JobContext) -> None:
    _measure_split(job, "validation", "validation")


def measure_test(job: JobContext) -> None:
    _measure_split(job, "test", "test")


def measure_further(job: JobContext) -> None:
    """Run an entry of `evaluations`, as an ordinary evaluation of a stage with that entry's settings."""
    request = job.stage.evaluation_requests[job.argument]
    measured = job.stage if request.step is None else job.stage.at_step(request.step)
    settings = job.stage.settings.for_evaluation(request.name)
    job_of_split = replace(job, stage=measured.model_copy(update={"settings": settings}))
    _measure_split(job_of_split, settings.evaluations[request.name].split, EVALUATION + request.name)


@process_state_restored()
def _measure_split(job: JobContext, split: Split, purpose: str) -> None:
    """Evaluate a split. `purpose` is the split or, for an entry of `evaluations`, its name in `Stage.uses`."""
    stage, settings = job.stage, job.stage.settings
    group = ProcessGroup.alone(settings) if job.rank is None else ProcessGroup.join(settings)
    files = group.from_rank(0, lambda: StageFiles.of(job))  # which reads them through, for their checksums
    refuse_damaged_inputs(job.store, stage.uses.get(purpose, ()))
    section = settings.test if split == "test" else settings.validation
    loggers = [] if job.rank else build_loggers(job.store, stage, evaluation=purpose)  # only the module writes to them
    restored = RestoredStage(
        stage,
        files,
        group,
        section.precision or settings.trainer.precision,
        module_logger=loggers[0] if loggers else MetricsLogger(job.folder),
        inference_mode=section.inference_mode and group.size == 1,  # FSDP changes its gathered weights in place
    )
    assert files.checkpoint is not None
    result: dict[str, Any] = {"step": read_trailer(files.checkpoint).step, "metrics": {}}
    reason = why_not_evaluable(restored.module, None, settings, split)
    if reason is None:
        restored.set_up()
        provider = restored.provider_of(split)
        reason = why_not_evaluable(restored.module, provider, settings, split)
    if reason:
        result["skipped"] = reason
        log.warning("Nothing was measured on the %s split: %s.", split, reason)
    else:
        with closing_loggers(loggers):
            metrics = _run_loop(restored, split, provider)
        log.info("%s: %s", job.argument or split, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        # JSON cannot represent NaN or infinity.
        result["metrics"] = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if isinstance(restored.module, SharedModule) and restored.module.texts:
            result["texts"] = json.loads(secret_values.hide(json.dumps(restored.module.texts, default=str)))
    group.leave()
    if not job.rank:
        atomic.write_text(job.output, json.dumps(result, indent=2, ensure_ascii=False) + "\n")


def _run_loop(restored: RestoredStage, split: Split, provider: Any) -> dict[str, float]:
    limit = debug_mode.BATCHES if restored.stage.settings.debug else None
    sets = evaluation_sets(restored.providers, provider, split, limit)
    datamodule = restored.expect_second_setup(provider)
    # A step or a hook of the user's may write each batch's predictions, so every rank must see all batches.
    is_plain = isinstance(restored.module, SharedModule) and not restored.stage.settings.callbacks
    metrics = run_evaluation(
        restored.trainer, restored.module, datamodule, restored.process_group, split, sets, divides_batches=is_plain
    )
    if metrics is None:
        raise empty_split_error(split)
    return metrics
