"""Plans the tasks that use `${results:...}`, which run once for all variants, and the tasks that collect for them."""

import json
from collections.abc import Callable, Sequence

from stagewise import secret_values
from stagewise.config.result_references import Reference
from stagewise.config.schema.settings import TaskSettings
from stagewise.config.task_configs import TaskConfig
from stagewise.config.tree import TARGET
from stagewise.plan.fingerprints import digest
from stagewise.plan.planning_context import FolderRequest, PlannedResults
from stagewise.plan.results import UsedResult
from stagewise.plan.stages import Stage
from stagewise.plan.task_planning import identities_of_files, plan_task
from stagewise.plan.tasks import MARKER, Task
from stagewise.plan.variant_planning import VariantPlanner

_COLLECT = "stagewise.jobs.collecting.collect_variants"


def run_tasks(
    variants: VariantPlanner, stages: Sequence[Stage], is_open: Callable[[str], bool], *, is_example: bool
) -> list[Task]:
    """Return those whose inputs are known. `is_open` tells whether a choice may still change who has a result."""
    if not variants.planned:
        return []
    first = variants.planned[0].variant
    by_key = {stage.key: stage for stage in stages}
    tasks = {
        name: _collecting_task(name, of, variants, by_key) for name, of in first.collected.items() if not is_open(of)
    }
    of_run = {*first.collected, *(config.name for config in first.run_tasks)}
    for config in first.run_tasks:
        needs = first.needs[config.name]
        if any(name not in tasks if name in of_run else is_open(name) for name in needs):
            continue
        own = [reference for reference in config.references if reference.name not in of_run]
        having = [
            planned
            for planned in variants.planned
            if all(one in planned.by_reference and one.name not in planned.diverged for one in own)
        ]
        if not having:
            continue
        if not is_example:
            _refuse_several_results(config, own, having)
        scope = having[0].for_whole_run(tasks.values())
        tasks[config.name] = plan_task(config, scope, variants.planner, next(variants.positions), debug=variants.debug)
    return list(tasks.values())


def _refuse_several_results(config: TaskConfig, references: list[Reference], variants: list[PlannedResults]) -> None:
    for reference in references:
        if len({planned.by_reference[reference].fingerprint for planned in variants}) > 1:
            raise config.references[reference].error(
                f'names "{reference}", which differs between variants, but this task runs once for all of them. '
                f"Write ${{results:{reference.name}}}."
            )


def _collecting_task(name: str, of: str, variants: VariantPlanner, stages: dict[str, Stage]) -> Task:
    stored = variants.planner.context.stored
    members, uses, identities = [], [], []
    for planned in variants.planned:
        if (result := planned.by_reference.get(Reference(of))) is None:
            continue
        member = {"name": result.variant, "values": planned.variant.combination.swept}
        members.append(member)
        if of in planned.diverged:
            continue
        member["folder"] = str(planned.folder(Reference(of)))
        file = ""
        if stage := stages.get(result.key):
            identities.append(identities_of_files(stage))
            if stage.settings.has_split("validation"):
                file, member["metrics"] = "validation.json", str(stored.evaluation_file(stage, "validation"))
            if stage.last and stage.reaches_end and stage.settings.has_split("test"):
                member["test"] = str(stored.evaluation_file(stage, "test"))
        else:
            member["metrics"] = str(stored.path / result.fingerprint / MARKER)
        uses.append(UsedResult(key=result.key, fingerprint=result.fingerprint, is_task=stage is None, file=file))
    # As text, so that a swept value with a _target_ is not built.
    run = {TARGET: _COLLECT, "members": secret_values.hide(json.dumps(members))}
    declared = digest([run, identities])
    return Task(
        name=name,
        fingerprint=stored.folder_for(FolderRequest(declared, {}, name, writer=name)),
        declared=declared,
        position=next(variants.positions),
        conditions={},
        places={"": f"${{results:{of}}}"},
        settings=TaskSettings(run=run, push=False),
        uses=uses,
        is_local=True,
    )
