"""Checks a stage's or task's metrics against `require`. Whatever depends on it waits for this check."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from stagewise.config.names import AFTER_TRAINING, find_metric, suggest_metric
from stagewise.config.schema.sections import read_bound
from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.store import atomic
from stagewise.store.job_context import JobContext, TaskContext
from stagewise.store.task_folders import TaskFolder

log = logging.getLogger(__name__)


def check_gate(job: JobContext) -> None:
    metrics = json.loads(job.folder.evaluation(job.stage, "validation").read_bytes())["metrics"]
    _check_bounds(job.stage, metrics, job.output, debug=job.stage.settings.debug)


def check_task_gate(job: TaskContext) -> None:
    _check_bounds(job.task, TaskFolder(job.folder).metrics(), job.output, debug=job.task.debug)


def _check_bounds(owner: Stage | Task, metrics: Mapping[str, float | None], output: Path, *, debug: bool) -> None:
    measured_by, remedy = (
        ("the task", "Change it") if isinstance(owner, Task) else ("the validation", "Train it further")
    )
    values, misses = {}, []
    for name, bound in owner.settings.require.items():
        found = find_metric(name, metrics, AFTER_TRAINING)
        if found is None:
            hint = suggest_metric(name, metrics)
            raise StagewiseError(f"{owner.where('require', name)} is not a metric of {measured_by}.{hint}")
        value = values[name] = metrics[found]
        if value is None:
            misses.append(f"{name} is not finite, and must be {bound.strip()}")
        elif not read_bound(bound)(value):
            misses.append(f"{name} is {value:.6g}, and must be {bound.strip()}")
    if not misses:
        log.info("Passed the gate.")
    elif debug:
        log.info("Debug mode ignores the failed gate: %s.", misses[0])
    else:
        raise StagewiseError(
            f"{owner.title} misses its gate: {'; '.join(misses)}. Later stages do not start. "
            f"{remedy}, or change {owner.where('require')}, which does not retrain anything."
        )
    atomic.write_text(output, json.dumps({"require": owner.settings.require, "metrics": values}) + "\n")
