"""One variant's stages and tasks as a graph: their order, and the steps of stages that others need."""

from dataclasses import dataclass

from stagewise.config.composing.compositions import Compositions
from stagewise.config.names import STAGE_SOURCE, checked_name, safe_name
from stagewise.config.result_references import Reference, ResultNames
from stagewise.config.stage_configs import (
    EVALUATION,
    StageConfig,
    TaskConfig,
    in_dependency_order,
    stage_configs,
    task_config,
    task_entries,
)
from stagewise.config.tree import TARGET, Node


@dataclass(frozen=True)
class Variant:
    """The stages and tasks for one combination of a sweep's values."""

    values: dict[str, str]  # by swept key, both abbreviated as in its name
    results: list[StageConfig | TaskConfig]  # in dependency order
    needed_steps: dict[Reference, Node]  # each step of a stage that is named anywhere, and where
    evaluated_steps: dict[str, dict[str, list[int]]]  # by stage and evaluation, the `at` steps within that stage

    @property
    def stages(self) -> list[StageConfig]:
        return [result for result in self.results if isinstance(result, StageConfig)]


def read_variant(values: dict[str, str], root: Node, run_name: Node, compositions: Compositions) -> Variant:
    names = _names(root)
    stages = {stage.name: stage for stage in stage_configs(root, run_name, names, compositions)}
    tasks = {names.tasks[written]: task_config(root, written, names, compositions) for written in names.tasks}
    results: dict[str, StageConfig | TaskConfig] = {**stages, **tasks}
    order = in_dependency_order({name: _dependencies(result, stages) for name, result in results.items()})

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
    return Variant(values, [results[name] for name in order], needed_steps, evaluated_steps)


def _names(root: Node) -> ResultNames:
    """Collect the names of stages and tasks. They share the run's folder, so their safe names must be unique."""
    taken: dict[str, str] = {}  # lower-case safe name -> who uses it

    def claim(node: Node, kind: str) -> str:
        name = checked_name(node, safe_name)
        if name.casefold() in taken:
            raise node.error(
                f'is "{node.value}", which gives the same folder and rule names ("{name}") as '
                f"{taken[name.casefold()]}. Rename one of them."
            )
        taken[name.casefold()] = f"the {kind} at {node.location}"
        return name

    stages = {}
    for entry in root.value["stages"].value:
        node = entry.child("name")
        if node is None:
            raise entry.error("has no name. Add one, such as name: first.")
        name = claim(node, "stage")
        stages[node.value] = name
    tasks = {written: claim(entry.with_value(written), "task") for written, entry in task_entries(root).items()}
    return ResultNames(stages, tasks)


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
