"""Makes the plan for a config: gives each stage and task its fingerprint, and the results that it depends on."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from stagewise.config.load import Config
from stagewise.config.stage_configs import StageConfig
from stagewise.config.variants import Variant
from stagewise.plan.ensemble_stages import ensembles
from stagewise.plan.fingerprints import digest
from stagewise.plan.planning_context import PlannedResults, PlanningContext, StoredResults, UntrackedValues
from stagewise.plan.stage_planning import StagePlanner
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.task_planning import plan_task
from stagewise.plan.tasks import Task


def make_plan(config: Config, stored: StoredResults) -> Plan:
    planner = StagePlanner(PlanningContext(stored), UntrackedValues(stored.stages), _ensembled_seeds(config))
    positions = itertools.count()
    stages: list[Stage] = []
    tasks: list[Task] = []
    for variant in config.variants:
        planned = _plan_variant(variant, planner, positions, debug=config.debug)
        tasks += planned.tasks
        stages += with_branches(
            [planner.with_evaluations(stage.name, planned) for stage in variant.stages], config.name
        )
    for stage in list(ensembles(stages, config.ensemble, stored)):
        stages.append(stage.model_copy(update={"position": next(positions), "versions": stored.versions_of(stage)}))
    return Plan(name=config.name, stages=_with_milestones(stages), tasks=tasks)


def _plan_variant(variant: Variant, planner: StagePlanner, positions: Iterator[int], *, debug: bool) -> PlannedResults:
    planned = PlannedResults(variant, planner.context.store_path)
    for config in variant.results:
        if isinstance(config, StageConfig):
            planned.add(planner.stage(config, planned, next(positions)))
        else:
            planned.add(plan_task(config, planned, planner, next(positions), debug=debug))
    return planned


def _ensembled_seeds(config: Config) -> list[int]:
    """Return the seeds of an ensemble's members. They get the same inputs, so they share one fit of the blocks."""
    if config.ensemble is None or "seed" not in config.ensemble.value:
        return []
    return list(dict.fromkeys(stage.settings.seed for stage in config.stages))


def _with_milestones(stages: list[Stage]) -> list[Stage]:
    """Set each stage's milestones. A stage that variants share keeps the steps that any of them needs."""
    needed: dict[str, set[int]] = defaultdict(set)
    for stage in stages:
        needed[stage.fingerprint].update(stage.needed_steps)
    return [
        stage.model_copy(update={"milestones": sorted(needed[stage.fingerprint])})
        if needed[stage.fingerprint]
        else stage
        for stage in stages
    ]


def with_branches(stages: list[Stage], run: str) -> list[Stage]:
    """Set the branch of each stage of one variant, and whether it is a leaf. `stages` must list parents first."""
    children = defaultdict(list)
    for stage in stages:
        children[stage.parent_name].append(stage)
    line_end: dict[str, Stage] = {}
    for stage in reversed(stages):
        following = children[stage.name]
        is_unforked = len(following) == 1 and following[0].parent_step is None
        line_end[stage.name] = line_end[following[0].name] if is_unforked else stage
    has_forks = len({end.name for end in line_end.values()}) > 1
    marked = []
    for stage in stages:
        end = line_end[stage.name]
        changes = {
            "run": run,
            "last": not children[stage.name],
            "curriculum": digest([run, stage.values, end.fingerprint]),
            "branch": end.name if has_forks else "",
        }
        marked.append(stage.model_copy(update=changes))
    return marked
