"""Finds the stage that the user has named."""

from stagewise.config.names import safe_name
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.plan.stages import Plan, Stage


def named_stage(plan: Plan, name: str) -> Stage:
    """`name` is a stage's name, or in a sweep its folder, such as seed=0/base."""
    found = [stage for stage in plan.stages if stage.key == name]
    found = found or [stage for stage in plan.stages if stage.name == safe_name(name)]
    if len({stage.fingerprint for stage in found}) > 1:
        raise StagewiseError(f'"{name}" is in several variants. Name one: {some_of(stage.key for stage in found)}.')
    if found:
        return found[0]
    if any(task.name == safe_name(name) for task in plan.tasks):
        raise StagewiseError(f'"{name}" is a task. Run it with: snakemake --cores 1 task_{safe_name(name)}')
    keys = [stage.key for stage in plan.stages]
    raise StagewiseError(f'There is no stage "{name}".{did_you_mean(name, keys) or f" There are: {some_of(keys)}."}')
