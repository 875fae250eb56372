"""Measures a stage's model.safetensors on a whole split."""

import json
import logging
import math
from functools import partial
from typing import Any

from stagewise.checkpoints.checksums import read_seal
from stagewise.config.debug_mode import BATCHES
from stagewise.config.schema.value_types import Split
from stagewise.errors import StagewiseError
from stagewise.evaluation.restoring import RestoredStage, StageFiles
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import REVISION, StageFolder, revision_mark
from stagewise.store.links import evaluation_file, link_outputs
from stagewise.training.lightning.evaluation_loop import EvaluationLoop, evaluation_sets, lacking
from stagewise.training.logs.metrics_logger import MetricsLogger
from stagewise.training.logs.user_loggers import build_loggers, closing_loggers
from stagewise.training.parallel.process_group import ProcessGroup

log = logging.getLogger(__name__)


def evaluate_stage(stage: Stage, split: Split) -> None:
    settings, files = stage.settings, StageFiles.of(stage)
    section = settings.test if split == "test" else settings.validation
    precision = section.precision or settings.trainer.precision
    restored = RestoredStage(
        stage, files, ProcessGroup.alone(settings), precision, inference_mode=section.inference_mode
    )
    loggers = build_loggers(stage, evaluation=split)  # they write nothing unless the module uses them
    stand_in = MetricsLogger(StageFolder(stage.fingerprint), 0, [], None)
    restored.trainer.module_logger = lambda: next(iter(loggers), stand_in)
    assert files.checkpoint is not None
    result: dict[str, Any] = {"step": read_seal(files.checkpoint).step, "metrics": {}}
    reason = lacking(restored.module, None, settings, split)
    if reason is None:
        restored.set_up()
        provider = restored.provider_of(split)
        reason = lacking(restored.module, provider, settings, split)
    if reason:
        result["skipped"] = reason
        log.warning("Nothing was measured on the %s split: %s.", split, reason)
    else:
        with closing_loggers(loggers):
            metrics = _measure(restored, split, provider)
        log.info("%s: %s", split, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        # JSON has no word for NaN or infinity.
        result["metrics"] = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    file = evaluation_file(stage, split)
    atomic.write_text(revision_mark(file), str(REVISION))
    atomic.write_text(file, json.dumps(result, indent=2, ensure_ascii=False) + "\n")
    link_outputs(stage)


def _measure(restored: RestoredStage, split: Split, provider: Any) -> dict[str, float]:
    settings, trainer, process_group = restored.stage.settings, restored.trainer, restored.process_group
    provide = partial(evaluation_sets, provider, settings, split, process_group, BATCHES if settings.debug else None)
    datamodule = restored.expect_second_setup(provider)
    if split == "test":
        loop = trainer.test_loop = EvaluationLoop(trainer.test_loop, process_group, provider, provide)
        results = trainer.test(restored.module, datamodule=datamodule, verbose=False)
    else:
        loop = trainer.validate_loop = EvaluationLoop(trainer.validate_loop, process_group, provider, provide)
        results = trainer.validate(restored.module, datamodule=datamodule, verbose=False)
    if not results or not all(data.sizes for data in loop.sets):
        raise StagewiseError(f"The {split} split is empty. If there is none, write data.splits.{split}: null.")
    return {name: value for result in results for name, value in result.items()}
