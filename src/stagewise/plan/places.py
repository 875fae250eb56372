"""Lists the places that undecided choices will fill, so that a dry run and the DAG show the whole run."""

import graphlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from stagewise.config.stage_configs import StageConfig
from stagewise.config.variants import Variant
from stagewise.plan.choices import Place, promotion_rule


@dataclass(frozen=True)
class OpenChoice:
    """A choice that waits for scores."""

    rule: str
    stage: str
    stages: list[str]  # the keys of the planned stages that it waits for
    after: list[str]  # the rules of earlier choices
    trials: range | None = None  # for a sampler, the trials that it waits for
    note: str = ""


@dataclass
class Undecided:
    """What stored results do not decide yet."""

    choices: list[OpenChoice] = field(default_factory=list)
    trials: dict[int, str] = field(default_factory=dict)  # by trial that is not yet drawn, its sampler's rule
    promotions: dict[str, int] = field(default_factory=dict)  # by stage, the number that will go on

    @property
    def is_empty(self) -> bool:
        return not (self.choices or self.trials or self.promotions)

    def affects(self, example: Variant, name: str) -> bool:
        """Whether it is still open which variants have this result, or go on from it."""
        return bool(self.trials) or not self.promotions.keys().isdisjoint(
            [name, *example.promotions_before.get(name, ())]
        )


def places(example: Variant, undecided: Undecided, shared: Collection[str], planned: Collection[str]) -> list[Place]:
    """Return the places in dependency order. `shared` names what all variants share, and `planned` what any has."""
    found: list[Place] = []
    rules: dict[str, dict[str, str]] = defaultdict(dict)  # by result and suffix
    for result in example.results:
        name, kind = result.name, "train" if isinstance(result, StageConfig) else "task"
        for suffix, after in _slots(example.promotions_before[name], undecided, name in shared, name in planned):
            needed = (rules[one] for one in example.needs[name] if one not in undecided.promotions)
            own = [rule for of_one in needed if (rule := of_one.get(suffix) or of_one.get(""))]
            rules[name][suffix] = f"{kind}_{name}{suffix}"
            found.append(Place(rule=rules[name][suffix], name=name, after=[*after, *own]))
    for choice in undecided.choices:
        of_stage = rules[choice.stage]
        suffixes = of_stage if choice.trials is None else ["", *(f"_trial_{number}" for number in choice.trials)]
        after = [*choice.after, *(of_stage[suffix] for suffix in suffixes if suffix in of_stage)]
        found.append(Place(rule=choice.rule, stages=choice.stages, after=after, note=choice.note))
    for name, needs in _needs_of_run_tasks(example).items():
        if name not in planned:
            after = [rule for one in needs for rule in rules[one].values()]
            after += [promotion_rule(one) for one in needs if one in undecided.promotions]
            rules[name][""] = f"task_{name}"
            found.append(Place(rule=rules[name][""], name=name, after=after))
    by_rule = {place.rule: place for place in found}
    order = graphlib.TopologicalSorter({place.rule: place.after for place in found}).static_order()
    return [by_rule[rule] for rule in order if rule in by_rule]


def _slots(
    before: list[str], undecided: Undecided, is_shared: bool, is_planned: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield the suffix of each of a result's places, with the choices that fill it."""
    if promotions := [name for name in before if name in undecided.promotions]:
        for number in range(min(undecided.promotions[name] for name in promotions)):
            yield f"_place_{number + 1}", list(map(promotion_rule, promotions))
    elif not is_shared:
        yield from ((f"_trial_{number}", [rule]) for number, rule in undecided.trials.items())
    elif undecided.trials and not is_planned:
        yield "", [next(iter(undecided.trials.values()))]


def _needs_of_run_tasks(example: Variant) -> dict[str, Collection[str]]:
    collecting: dict[str, Collection[str]] = {name: [of] for name, of in example.collected.items()}
    return {**collecting, **{task.name: example.needs[task.name] for task in example.run_tasks}}
