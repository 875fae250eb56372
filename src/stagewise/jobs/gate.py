"""`require`: bounds on a stage's validation, which later stages wait for."""

import json
import logging

from stagewise.config.schema.sections import read_bound
from stagewise.errors import StagewiseError, did_you_mean
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.links import output_file

log = logging.getLogger(__name__)


def check_gate(stage: Stage) -> None:
    metrics = json.loads(output_file(stage, "validation").read_bytes())["metrics"]
    values, misses = {}, []
    for name, bound in stage.settings.require.items():
        found = next((key for key in (name, name.removeprefix("val_"), f"val_{name}") if key in metrics), None)
        if found is None:
            hint = did_you_mean(name, metrics) or f" There are: {', '.join(metrics) or 'none'}."
            raise StagewiseError(f"{stage.where('require', name)} names no metric of the validation.{hint}")
        values[name] = value = metrics[found]
        if value is None or not read_bound(bound)(value):
            misses.append(f"{name} is {'not finite' if value is None else f'{value:.6g}'}, and must be {bound.strip()}")
    if misses and not stage.settings.debug:
        raise StagewiseError(
            f'Stage "{stage.key}" misses its gate: {"; ".join(misses)}. Later stages do not start. '
            f"Train it further, or change {stage.where('require')}, which trains nothing again."
        )
    log.info("%s.", f"Debug mode lets it pass, though {misses[0]}" if misses else "Passed the gate")
    atomic.write_text(
        output_file(stage, "gate"), json.dumps({"require": stage.settings.require, "metrics": values}) + "\n"
    )
