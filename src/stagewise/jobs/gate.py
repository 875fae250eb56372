"""Checks `require`: bounds on a stage's validation, which later stages wait for."""

import json
import logging

from stagewise.config.schema.sections import read_bound
from stagewise.errors import StagewiseError
from stagewise.job_context import JobContext
from stagewise.metric_names import AFTER_TRAINING, find_metric, suggest_metric
from stagewise.store import atomic

log = logging.getLogger(__name__)


def check_gate(job: JobContext) -> None:
    stage = job.stage
    metrics = json.loads(job.folder.evaluation(stage, "validation").read_bytes())["metrics"]
    values, misses = {}, []
    for name, bound in stage.settings.require.items():
        found = find_metric(name, metrics, AFTER_TRAINING)
        if found is None:
            hint = suggest_metric(name, metrics)
            raise StagewiseError(f"{stage.where('require', name)} names no metric of the validation.{hint}")
        values[name] = metrics[found]
        if values[name] is None:
            misses.append(f"{name} is not finite, and must be {bound.strip()}")
        elif not read_bound(bound)(values[name]):
            misses.append(f"{name} is {values[name]:.6g}, and must be {bound.strip()}")
    if not misses:
        log.info("Passed the gate.")
    elif stage.settings.debug:
        log.info("Debug mode lets it pass, though %s.", misses[0])
    else:
        raise StagewiseError(
            f'Stage "{stage.key}" misses its gate: {"; ".join(misses)}. Later stages do not start. '
            f"Train it further, or change {stage.where('require')}, which trains nothing again."
        )
    atomic.write_text(job.output, json.dumps({"require": stage.settings.require, "metrics": values}) + "\n")
