"""Plans the stages and tasks of each variant, as far as its promotions and its finite losses allow."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from stagewise.config.choosing import deciding_stage
from stagewise.config.result_references import Reference
from stagewise.config.stage_configs import StageConfig
from stagewise.config.variants import Variant
from stagewise.plan.choices import promotion_rule
from stagewise.plan.fingerprints import digest
from stagewise.plan.planning_context import PlannedResults
from stagewise.plan.stage_planning import StagePlanner
from stagewise.plan.stages import Stage
from stagewise.plan.task_planning import plan_task


class VariantPlanner:
    """Holds the variants that have been planned. Without `chooses`, each has all of its stages and tasks."""

    def __init__(self, planner: StagePlanner, run: str, *, debug: bool, chooses: bool) -> None:
        self.planner = planner
        self.run = run
        self.debug = debug
        self.chooses = chooses
        self.positions = itertools.count()
        self.planned: list[PlannedResults] = []

    def add(self, variant: Variant, drawn_by: Sequence[str] = ()) -> PlannedResults:
        planned = PlannedResults(variant, self.planner.context.store_path, drawn_by)
        self.planned.append(planned)
        self.extend(planned)
        return planned

    def extend(self, planned: PlannedResults) -> None:
        """Plan the results that the variant can have by now."""
        variant = planned.variant
        judged = _judged(variant) if self.chooses else set()
        for config in variant.results:
            if Reference(config.name) in planned.by_reference or (self.chooses and not _is_due(config.name, planned)):
                continue
            position = next(self.positions)
            result = (
                self.planner.stage(config, planned, position)
                if isinstance(config, StageConfig)
                else plan_task(config, planned, self.planner, position, debug=self.debug)
            )
            if self.chooses:
                chosen_by = [*planned.drawn_by, *map(promotion_rule, variant.promotions_before[config.name])]
                changes: dict[str, object] = {"chosen_by": chosen_by}
                if isinstance(result, Stage) and config.name in judged:
                    changes.update(may_diverge=True, diverged=self.planner.context.stored.divergence_of(result))
                    planned.diverged.update([config.name] if changes["diverged"] else [])
                result = result.model_copy(update=changes)
            planned.add(result)

    def stages(self, planned: PlannedResults) -> list[Stage]:
        """Return the variant's planned stages, complete with their evaluations and branches."""
        configs = planned.variant.stages
        stages = {
            config.name: self.planner.with_evaluations(config.name, planned)
            for config in configs
            if Reference(config.name) in planned.by_reference
        }
        ends = _line_ends(configs)
        parents = {config.parent.name for config in configs if config.parent}
        has_forks = len(set(ends.values())) > 1
        finishing = _finishing(planned, parents) if self.chooses else stages.keys()
        marked = []
        for name, stage in stages.items():
            # In a search, a line's later stages are not known from the start, so its first one names it.
            naming = next(one for one in stages if ends[one] == ends[name]) if self.chooses else ends[name]
            changes = {
                "run": self.run,
                "last": name not in parents,
                "reaches_end": name in finishing,
                "curriculum": digest([self.run, stage.values, stages[naming].fingerprint]),
                "branch": ends[name] if has_forks else "",
            }
            marked.append(stage.model_copy(update=changes))
        return marked


def _is_due(name: str, planned: PlannedResults) -> bool:
    needs = planned.variant.needs[name]
    has_inputs = planned.diverged.isdisjoint(needs) and all(Reference(one) in planned.by_reference for one in needs)
    return has_inputs and planned.promoted_from.issuperset(planned.variant.promotions_before[name])


def _judged(variant: Variant) -> set[str]:
    """The results that some choice rests on. A stage among them may diverge without failing the run."""
    names = [*(stage.name for stage in variant.stages if stage.promote), deciding_stage(variant)]
    return set().union(*(variant.upstream[name] for name in names if name))


def _finishing(planned: PlannedResults, parents: set[str]) -> set[str]:
    """The results that lead to a last stage which the variant has reached, and is promoted from if it has to be."""
    leaves = [
        stage.name
        for stage in planned.variant.stages
        if stage.name not in parents
        and Reference(stage.name) in planned.by_reference
        and (not stage.promote or stage.name in planned.promoted_from)
    ]
    return set().union(*(planned.variant.upstream[name] for name in leaves))


def _line_ends(stages: list[StageConfig]) -> dict[str, str]:
    """By stage, the last stage of its unforked chain. `stages` must list parents first."""
    children = defaultdict(list)
    for stage in stages:
        if stage.parent:
            children[stage.parent.name].append((stage.name, stage.parent.step))
    ends: dict[str, str] = {}
    for stage in reversed(stages):
        following = children[stage.name]
        is_unforked = len(following) == 1 and following[0][1] is None
        ends[stage.name] = ends[following[0][0]] if is_unforked else stage.name
    return ends
