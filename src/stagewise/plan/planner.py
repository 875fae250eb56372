"""Makes the plan for a config: gives each stage and task its fingerprint, and the results that it depends on."""

from collections import defaultdict
from dataclasses import replace

from stagewise.config.load import Config
from stagewise.plan.choice_planning import ChoicePlanner
from stagewise.plan.ensemble_stages import ensembles
from stagewise.plan.places import Undecided, places
from stagewise.plan.planning_context import PlanningContext, StoredResults, UntrackedValues
from stagewise.plan.run_tasks import run_tasks
from stagewise.plan.stage_planning import StagePlanner
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.variant_planning import VariantPlanner


def make_plan(config: Config, stored: StoredResults) -> Plan:
    return _plan(config, stored).model_copy(update={"remote": config.remote, "push_samples": config.push_samples})


def _plan(config: Config, stored: StoredResults) -> Plan:
    planner = StagePlanner(PlanningContext(stored), UntrackedValues(stored.stages), _ensembled_seeds(config))
    if config.choosing is None:
        return _plan_without_choices(config, planner, is_example=False)
    variants = VariantPlanner(planner, config.name, debug=config.debug, chooses=True)
    chooser = ChoicePlanner(config.choosing, variants)
    chooser.plan(config.variants)
    chooser.rank_finalists()
    plan = _assembled(config, variants, chooser.undecided, is_example=False)
    choices = [*chooser.choices, *chooser.best_choice(config.name, plan.results, planner.context.folder_of)]
    changes: dict[str, object] = {"rankings": chooser.rankings, "choices": choices}
    if not chooser.undecided.is_empty:  # planned last, so that no example takes a folder from a real variant
        examples = replace(config, variants=config.choosing.examples, ensemble=None)
        changes["examples"] = example_plan = _plan_without_choices(examples, planner, is_example=True)
        planned = {result.name for result in plan.results}
        changes["places"] = places(chooser.example, chooser.undecided, _shared_results(example_plan), planned)
    return plan.model_copy(update=changes)


def _plan_without_choices(config: Config, planner: StagePlanner, *, is_example: bool) -> Plan:
    variants = VariantPlanner(planner, config.name, debug=config.debug, chooses=False)
    for variant in config.variants:
        variants.add(variant)
    return _assembled(config, variants, Undecided(), is_example=is_example)


def _assembled(config: Config, variants: VariantPlanner, undecided: Undecided, *, is_example: bool) -> Plan:
    """Join the variants' stages and tasks, and add what belongs to several variants."""
    stored = variants.planner.context.stored
    by_variant = [variants.stages(planned) for planned in variants.planned]
    stages = [stage for of_variant in by_variant for stage in of_variant]
    tasks = [task for planned in variants.planned for task in planned.tasks]

    def is_open(name: str) -> bool:
        return not undecided.is_empty and undecided.affects(variants.planned[0].variant, name)

    tasks += run_tasks(variants, stages, is_open, is_example=is_example)
    if config.ensemble and undecided.is_empty:
        broken = [planned.variant.combination.group for planned in variants.planned if planned.diverged]
        members = [
            stage
            for planned, of_variant in zip(variants.planned, by_variant, strict=True)
            for stage in of_variant
            if stage.reaches_end and planned.variant.combination.group not in broken
        ]
        for stage in ensembles(members, config.ensemble, stored):
            changes = {"position": next(variants.positions), "versions": stored.versions_of(stage)}
            stages.append(stage.model_copy(update=changes))
    return Plan(name=config.name, stages=_with_milestones(stages), tasks=tasks)


def _shared_results(plan: Plan) -> set[str]:
    fingerprints = defaultdict(set)
    for result in plan.results:
        fingerprints[result.name].add(result.fingerprint)
    return {name for name, found in fingerprints.items() if len(found) == 1}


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
