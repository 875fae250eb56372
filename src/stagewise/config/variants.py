"""One variant's stages and tasks as a graph: their order, and the steps of stages that others need."""

import functools
from dataclasses import dataclass

from stagewise.config.composing.compositions import Compositions, compose_sections
from stagewise.config.names import STAGE_SOURCE
from stagewise.config.result_references import Reference
from stagewise.config.stage_configs import EVALUATION, Dependencies, StageConfig, in_dependency_order, stage_configs
from stagewise.config.stage_entries import stage_entries
from stagewise.config.sweeps import Combination
from stagewise.config.task_configs import TaskConfig, task_config, task_entries
from stagewise.config.tree import TARGET, Node


@dataclass(frozen=True)
class Variant:
    """The stages and tasks for one combination of a sweep's values."""

    combination: Combination
    results: list[StageConfig | TaskConfig]  # in dependency order
    needs: Dependencies
    listed: list[str]  # the names of its stages, in the config's order
    needed_steps: dict[Reference, Node]  # each step of a stage that is named anywhere, and where
    evaluated_steps: dict[str, dict[str, list[int]]]  # by stage and evaluation, the `at` steps within that stage
    run_tasks: list[TaskConfig]  # those that depend on `${results:...}`, and so belong to no variant
    collected: dict[str, str]  # see `ResultNames.collected`

    @property
    def values(self) -> dict[str, str]:
        return self.combination.values

    @property
    def stages(self) -> list[StageConfig]:
        return [result for result in self.results if isinstance(result, StageConfig)]

    def stage(self, name: str) -> StageConfig:
        return next(stage for stage in self.stages if stage.name == name)

    @functools.cached_property
    def upstream(self) -> dict[str, set[str]]:
        """By result, its own name and those of all that it depends on."""
        found: dict[str, set[str]] = {}
        for result in self.results:
            found[result.name] = {result.name}.union(*(found[name] for name in self.needs[result.name]))
        return found

    @functools.cached_property
    def promotions_before(self) -> dict[str, list[str]]:
        """By result, the stages from which the variant must be promoted first. An own task follows its stage."""
        promoting = [stage.name for stage in self.stages if stage.promote]
        owners = {task.name: stage.name for stage in self.stages for task in stage.tasks}
        found = {}
        for name, upstream in self.upstream.items():
            stages = [owners[task] for task in upstream if task in owners]
            before = (upstream - {name}).union(*(self.upstream[stage] - {stage} for stage in stages))
            found[name] = [stage for stage in promoting if stage in before and stage != name]
        return found


def read_variant(combination: Combination, run_name: Node, compositions: Compositions) -> Variant:
    root = combination.root
    entries, names = stage_entries(root)
    stages = {stage.name: stage for stage in stage_configs(root, entries, run_name, names, compositions)}
    results: dict[str, StageConfig | TaskConfig] = dict(stages)
    results.update({task.name: task for stage in stages.values() for task in stage.tasks})
    of_stages = set(results)
    for written in task_entries(root):
        name, composed = names.tasks[written], compositions.of(compose_sections(root), root)
        results[name] = task_config(root, written, name, names, composed)
    needs = {name: _dependencies(result, stages) for name, result in results.items()}
    order = [
        name for name in in_dependency_order({**{name: {} for name in names.collected}, **needs}) if name in results
    ]
    of_run = _of_whole_run([results[name] for name in order], set(names.collected), of_stages)

    named = [result.references for result in results.values()]
    named += [stage.evaluation_references for stage in stages.values()]
    needed_steps = {
        reference: node for found in named for reference, node in found.items() if reference.step is not None
    }
    for reference, node in needed_steps.items():
        _check_step(reference, stages[reference.name], node)
    evaluated_steps = _evaluated_steps(stages)
    for name, by_evaluation in evaluated_steps.items():
        for evaluation, steps in by_evaluation.items():
            node = stages[name].tree.nearest("evaluations", evaluation, "at")
            needed_steps.update({Reference(name, step): node for step in steps})
    for stage in stages.values():
        _check_average(stage, stages)
    return Variant(
        combination=combination,
        results=[results[name] for name in order if name not in of_run],
        needs=needs,
        listed=[entry.name for entry in entries],
        needed_steps=needed_steps,
        evaluated_steps=evaluated_steps,
        run_tasks=list(of_run.values()),
        collected=names.collected,
    )


def _of_whole_run(
    results: list[StageConfig | TaskConfig], collecting: set[str], of_stages: set[str]
) -> dict[str, TaskConfig]:
    """Return the tasks that use `${results:...}`, directly or through other tasks."""
    tasks: dict[str, TaskConfig] = {}
    if not collecting:
        return tasks
    for result in results:
        is_of_run = any(one.name in collecting or one.name in tasks for one in result.references)
        if is_of_run and isinstance(result, TaskConfig) and result.name not in of_stages:
            tasks[result.name] = result
    for result in (result for result in results if result.name in of_stages):
        evaluated = result.evaluation_references if isinstance(result, StageConfig) else {}
        for reference, node in {**result.references, **evaluated}.items():
            if reference.name in collecting or reference.name in tasks:
                raise node.error(
                    "depends on the results of all variants, but belongs to a single variant. "
                    "Use ${results:...} only in top-level tasks that no stage needs."
                )
    return tasks


def _dependencies(result: StageConfig | TaskConfig, stages: dict[str, StageConfig]) -> dict[str, Node]:
    references = dict(result.references)
    if isinstance(result, TaskConfig):
        for use in result.uses:
            if use.file.startswith(EVALUATION) and use.reference.name in stages:
                references.update(stages[use.reference.name].evaluation_references)
    return {reference.name: node for reference, node in references.items()}


def _range_text(stage: StageConfig) -> str:
    start = "" if stage.start is None else f" from step {stage.start}"
    end = "" if stage.end is None else f" to step {stage.end}"
    return f'"{stage.name}" runs{start}{end}'


def _is_beyond_end(step: int, stage: StageConfig) -> bool:
    may_be_extended = bool(stage.settings.monitors)
    return stage.end is not None and step > stage.end and not may_be_extended


def _check_step(reference: Reference, stage: StageConfig, node: Node) -> None:
    assert reference.step is not None
    if _is_beyond_end(reference.step, stage) or (stage.start is not None and reference.step < stage.start):
        raise node.error(
            f"names {reference}, but {_range_text(stage)}. Steps count from the start of the run. "
            "Name a step in that range, or the stage that contains this step."
        )


def _evaluated_steps(stages: dict[str, StageConfig]) -> dict[str, dict[str, list[int]]]:
    """Assign each `at` step to the stages that contain it. If the config cannot tell, use the first that may."""
    held: dict[str, dict[str, list[int]]] = {}
    held_so_far: dict[str, set[tuple[str, int]]] = {}  # by stage, what it or an ancestor evaluates
    asked_of: dict[tuple[str, int], list[StageConfig]] = {}  # by evaluation and step
    for stage in stages.values():
        held_so_far[stage.name] = set(held_so_far[stage.parent.name]) if stage.parent else set()
        for name, evaluation in stage.settings.evaluations.items():
            for step in sorted(set(evaluation.at)):
                asked_of.setdefault((name, step), []).append(stage)
                if _holds(stage, step, is_held_above=(name, step) in held_so_far[stage.name]):
                    held.setdefault(stage.name, {}).setdefault(name, []).append(step)
                    held_so_far[stage.name].add((name, step))
    for (name, step), asked in asked_of.items():
        if not any((name, step) in held_so_far[stage.name] for stage in asked):
            ranges = "; ".join(_range_text(stage) for stage in asked)
            raise (
                asked[0]
                .tree.nearest("evaluations", name, "at")
                .error(
                    f"has step {step}, which no stage with this evaluation holds: {ranges}. Steps count from the start "
                    "of the run. Remove it, or write the evaluation in the stage that holds it."
                )
            )
    return held


def _holds(stage: StageConfig, step: int, *, is_held_above: bool) -> bool:
    if _is_beyond_end(step, stage):
        return False
    if stage.start is None:
        return not is_held_above
    return step > stage.start or (step == 0 and stage.parent is None)


def _check_average(stage: StageConfig, stages: dict[str, StageConfig]) -> None:
    """Check that the averaged stages have the same model class. Keys and shapes can only be checked later."""
    members = {name: stages[stage.sources[STAGE_SOURCE + name].name].settings for name in stage.settings.average}
    if not members:
        return
    first, *others = members
    for other in others:
        targets = members[first].model[TARGET], members[other].model[TARGET]
        if targets[0] != targets[1]:
            raise stage.tree.nearest("average", other).error(
                f"is a {targets[1]}, but {first} is a {targets[0]}. Only models of the same class can be averaged. "
                "Remove one of them."
            )
