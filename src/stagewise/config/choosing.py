"""The settings by which results decide the graph: promotions, a sampler, and the stage that names the best variant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stagewise.config.schema.settings import Settings
from stagewise.config.search import Draw, Search, Space
from stagewise.config.stage_configs import StageConfig
from stagewise.config.sweeps import Sweep
from stagewise.config.tree import Node
from stagewise.config.variants import Variant

BEST = "best"
_HOLDOUT = "To set one aside: holdout: {validation: 0.1}."


@dataclass(frozen=True)
class Sampling:
    """A search whose sampler is told the scores of its earlier trials."""

    search: Search
    space: Space
    node: Node  # the sampler's
    read_trials: Callable[[dict[int, Draw]], list[Variant]]  # takes draws by trial number


@dataclass(frozen=True)
class Choosing:
    """How a config's variants are chosen."""

    promotions: dict[str, int]  # by stage, in dependency order
    sampling: Sampling | None
    examples: list[Variant]  # a few variants that stand for those not yet chosen or drawn


def deciding_stage(variant: Variant) -> str | None:
    """The stage whose validation names the best variant: the last listed of those beyond the most promotions."""
    stages = {stage.name: stage for stage in variant.stages if stage.settings.has_split("validation")}
    validated = [name for name in reversed(variant.listed) if name in stages]
    return max(
        validated, key=lambda name: len(variant.promotions_before[name]) + bool(stages[name].promote), default=None
    )


def first_judged_stage(variant: Variant) -> str | None:
    """The stage whose scores a sampler is told."""
    return next((stage.name for stage in variant.stages if stage.promote), None) or deciding_stage(variant)


def checked_promotions(variants: Sequence[Variant], sweep: Sweep) -> dict[str, int]:
    """Return the number of variants that go on from each stage with `promote`."""
    first = variants[0]
    promotions = _promotions(first)
    for variant in variants:
        if _promotions(variant) != promotions:
            node = next(stage.promote for one in (variant, first) for stage in one.stages if stage.promote)
            raise node.error("differs between variants, which then cannot be compared. Do not sweep it, or its rounds.")
    for stage in first.stages:
        if stage.promote is None:
            continue
        if not sweep.axes:
            raise stage.promote.error("chooses among the variants of a sweep, but there is no sweep. Remove it.")
        arriving = _arriving(stage.name, first, sweep)
        if stage.promote.value > arriving:
            seeds = ", as those that differ only in a seed count as one" if sweep.crossed else ""
            raise stage.promote.error(
                f"is {stage.promote.value}, but only {arriving} variant(s) reach this stage{seeds}. "
                f"Write {arriving} or fewer."
            )
    return promotions


def _promotions(variant: Variant) -> dict[str, int]:
    return {stage.name: stage.promote.value for stage in variant.stages if stage.promote}


def check_judged_stages(variants: Sequence[Variant], sweep: Sweep) -> None:
    """Raise unless the variants have scores that can be compared, wherever a choice needs them."""
    first = variants[0]
    for variant in variants:
        for stage in variant.stages:
            if stage.promote and not stage.settings.has_split("validation"):
                raise stage.promote.error(f"chooses by validation, but there is no validation split. {_HOLDOUT}")
            if stage.promote:
                _refuse_other_score(stage, first.stage(stage.name), sweep)
        name, of_first = deciding_stage(variant), deciding_stage(first)
        if name and of_first and 1 not in map(_promotions(variant).get, variant.promotions_before[name]):
            _refuse_other_score(variant.stage(name), first.stage(of_first), sweep)
        if sweep.search and sweep.search.sampler and not first_judged_stage(variant):
            sampler = sweep.root.nearest("search", "sampler")
            raise sampler.error(f"learns from validation, but no stage has a validation split. {_HOLDOUT}")
    promotions, judged = _promotions(first), [deciding_stage(first)]
    for name in dict.fromkeys([*promotions, *filter(None, judged)]):
        arriving = _arriving(name, first, sweep)
        if promotions.get(name, 1) < arriving and _is_shared(name, variants):
            stage = first.stage(name)
            raise (stage.promote or stage.tree).error(
                f'cannot rank the variants, as "{name}" is the same in all of them. '
                + (
                    "Promote after a stage that a swept key changes."
                    if stage.promote
                    else "List the stage to compare last."
                )
            )
    if taken := next((task for task in first.run_tasks if task.name == BEST), None):
        raise taken.tree.error(f'would take the folder "{BEST}", which holds the best variant. Rename it.')


def _is_shared(name: str, variants: Sequence[Variant]) -> bool:
    """Whether a stage, and all that it depends on, has the same settings in all variants with the same seeds."""

    def settings_of(variant: Variant) -> list[object]:
        upstream = [result for result in variant.results if result.name in variant.upstream.get(name, ())]
        return [deciding_stage(variant), *(result.settings.model_dump(exclude={"vars"}) for result in upstream)]

    def seeds_of(variant: Variant) -> object:
        return variant.values.items() - variant.combination.group.items()

    first = settings_of(variants[0])
    return all(settings_of(variant) == first for variant in variants if seeds_of(variant) == seeds_of(variants[0]))


def _refuse_other_score(stage: StageConfig, other: StageConfig, sweep: Sweep) -> None:
    weights = stage.settings.score_weights
    if weights != other.settings.score_weights:
        raise sweep.section.error(
            f'changes the score of "{stage.name}", so variants cannot be compared. Use one score.'
        )
    if stage.settings.holdout.validation != other.settings.holdout.validation:
        raise sweep.section.error(f'changes the validation samples of "{stage.name}". Use one holdout.validation.')
    for name in weights:
        metric = name.removeprefix("val_").partition("/")[0]
        if _definition(stage.settings, metric) != _definition(other.settings, metric):
            raise sweep.section.error(
                f'changes how "{name}" is computed in "{stage.name}", so its values cannot be compared between '
                "variants. Set `score` to a metric that is the same for all, as in score: {accuracy: max}."
            )


def _definition(settings: Settings, metric: str) -> object:
    if metric == "loss":
        return settings.loss, settings.losses, settings.objective
    term = settings.losses.get(metric.removeprefix("loss_"))
    rewards = (settings.objective or {}).get("rewards") if metric == "reward" else None
    return settings.metrics.get(metric), term and term.loss, rewards


def _arriving(stage: str, first: Variant, sweep: Sweep) -> int:
    """Return how many variants reach a stage. Those that differ only in a seed count as one."""
    promotions = _promotions(first)
    return min([sweep.groups, *(promotions[before] for before in first.promotions_before[stage])])
