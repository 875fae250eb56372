"""Makes the choices that stored results allow, and plans the variants as far as those choices reach."""

from collections.abc import Callable, Sequence
from typing import Any

from stagewise.config.choosing import Choosing, Sampling, deciding_stage, first_judged_stage
from stagewise.config.config_writing import config_text
from stagewise.config.result_references import Reference
from stagewise.config.search import Range
from stagewise.config.sweeps import variant_name
from stagewise.config.variants import Variant
from stagewise.plan.choices import BEST_RULE, Choice, Ranking, promotion_rule
from stagewise.plan.places import OpenChoice, Undecided
from stagewise.plan.planning_context import PlannedResults
from stagewise.plan.ranking import rank
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.plan.variant_planning import VariantPlanner


class ChoicePlanner:
    """Plans the variants of a config that has `promote` or `search`."""

    def __init__(self, choosing: Choosing, variants: VariantPlanner) -> None:
        self.choosing = choosing
        self.example = choosing.examples[0]
        self.variants = variants
        self.choices: list[Choice] = []
        self.rankings: list[Ranking] = []
        self.undecided = Undecided()
        self.last_sample: list[str] = []  # its rule, if there is a sampler
        self.best = OpenChoice(BEST_RULE, "", [], [])  # until `rank_finalists`

    def plan(self, known: Sequence[Variant]) -> None:
        for variant in known:
            self.variants.add(variant)
        if self.choosing.sampling:
            self._sample(self.choosing.sampling)
        for name, count in self.choosing.promotions.items():
            self._promote(name, count)

    def _rank(
        self, variants: Sequence[PlannedResults], name: str, promote: int | None, *, is_final: bool
    ) -> tuple[Ranking, list[str]]:
        """Return the ranking, and the keys of the stages that it rests on."""
        stage_of = _stage_like(name, self.example)
        weights = self.example.stage(name).settings.score_weights
        template = Ranking(stage=name, promote=promote, weights=weights, standings=[], is_final=is_final)
        stages = [planned.by_reference.get(Reference(stage_of(planned))) for planned in variants]
        keys = [stage.key for stage in stages if isinstance(stage, Stage) and not stage.diverged]
        return rank(variants, stage_of, self.variants.planner, template), keys

    def _sample(self, sampling: Sampling) -> None:
        search, name = sampling.search, str(first_judged_stage(self.example))
        at_once = search.at_once or 1
        # The number of trials is left out, so that a longer search begins like a shorter one.
        given: dict[str, Any] | None = {
            "sampler": search.sampler,
            "seed": search.seed,
            "at_once": at_once,
            "space": {key: one.model_dump() if isinstance(one, Range) else one for key, one in sampling.space.items()},
        }
        keys: list[str] = []
        problem, before = None, range(0)
        for batch, start in enumerate(range(0, search.trials, at_once), 1):
            rule, numbers, draws = f"sample_{batch}", range(start, min(start + at_once, search.trials)), None
            if given is None:
                self.undecided.choices.append(OpenChoice(rule, name, keys, self.last_sample, before))
            else:
                place = str(sampling.node)
                choice = Choice(
                    rule=rule,
                    kind="sample",
                    stages=keys,
                    after=self.last_sample,
                    given=given,
                    named_at=place,
                    problem=problem,
                )
                self.choices.append(choice)
                draws = self.variants.planner.context.stored.draws_of(choice)
            given, keys, before, self.last_sample = None, [], numbers, [rule]
            if draws is None:
                self.undecided.trials.update(dict.fromkeys(numbers, rule))
                continue
            drawn = sampling.read_trials(dict(zip(numbers, draws, strict=False)))
            added = [self.variants.add(variant, [rule]) for variant in drawn]
            ranking, keys = self._rank(added, name, None, is_final=True)
            if ranking.is_final:
                scores = {standing.name: standing.score for standing in ranking.standings}
                in_order = dict.fromkeys(variant_name(variant.combination.group) for variant in drawn)
                given = {"after": self.choices[-1].identity, "scores": [scores[group] for group in in_order]}
                problem = ranking.problem

    def _arriving(self, name: str) -> tuple[list[PlannedResults], list[str], bool]:
        """Return the variants that have reached a stage, the choices before it, and whether all of those are made."""
        before = self.example.promotions_before[name]
        arrived = [planned for planned in self.variants.planned if planned.promoted_from.issuperset(before)]
        is_known = not self.undecided.trials and self.undecided.promotions.keys().isdisjoint(before)
        return arrived, [*map(promotion_rule, before)] or self.last_sample, is_known

    def _promote(self, name: str, count: int) -> None:
        arrived, after, is_known = self._arriving(name)
        ranking, keys = self._rank(arrived, name, count, is_final=is_known)
        self.rankings.append(ranking := _with_problem(ranking))
        rule = promotion_rule(name)
        if ranking.is_final:
            given = {"stage": name, "ranking": ranking.model_dump(include={"standings", "promote"})}
            self.choices.append(
                Choice(rule=rule, kind="promote", stages=keys, after=after, given=given, problem=ranking.problem)
            )
        else:
            self.undecided.choices.append(OpenChoice(rule, name, keys, after, note=f"the best {count}"))
        if not ranking.chosen:
            self.undecided.promotions[name] = count
        chosen = {variant for standing in ranking.chosen for variant in standing.variants}
        for planned in arrived:
            if variant_name(planned.values) in chosen:
                planned.promoted_from.add(name)
                self.variants.extend(planned)

    def rank_finalists(self) -> None:
        """Add the ranking that names the best variant, unless a promotion has made it."""
        name = deciding_stage(self.example)
        if name is None:
            return
        arrived, after, is_known = self._arriving(name)
        ranking, keys = self._rank(arrived, name, self.choosing.promotions.get(name), is_final=is_known)
        if name not in self.choosing.promotions:
            if any(deciding_stage(example) != name for example in self.choosing.examples):  # the last of their rounds
                ranking = ranking.model_copy(update={"stage": name.rpartition("_")[0]})
            self.rankings.append(_with_problem(ranking))
        after = list(dict.fromkeys([*after, *map(promotion_rule, self.choosing.promotions)]))
        self.best = OpenChoice(BEST_RULE, name, keys, after)
        if not ranking.is_final or not self.undecided.is_empty:
            self.undecided.choices.append(self.best)

    def best_choice(
        self, run: str, results: Sequence[Stage | Task], folder_of: Callable[[Stage | Task], str]
    ) -> list[Choice]:
        """Return the job that makes the folder of the best variant, once nothing else is undecided."""
        if deciding_stage(self.example) is None or not self.undecided.is_empty:
            return []
        ranking = next((one for one in self.rankings if one.stage == self.best.stage), self.rankings[-1])
        given: dict[str, Any] = {}
        if ranking.chosen:
            name = ranking.chosen[0].variants[0]  # the first seed, as the best one would be chosen for its luck
            winner = next(planned for planned in self.variants.planned if variant_name(planned.values) == name)
            own = [result for result in results if result.values and result.values.items() <= winner.values.items()]
            given = {
                "variant": name,
                "stage": ranking.stage,
                "config": config_text(winner.variant, run),
                "keys": {result.name: result.key for result in own},
                "folders": {result.name: folder_of(result) for result in own},
            }
        return [
            Choice(
                rule=BEST_RULE,
                kind="best",
                stages=self.best.stages,
                after=self.best.after,
                given=given,
                problem=ranking.problem,
            )
        ]


def _stage_like(name: str, example: Variant) -> Callable[[PlannedResults], str]:
    """A sweep over `repeat` gives variants different last stages."""
    is_last = name == deciding_stage(example) and not example.stage(name).promote
    return lambda planned: (is_last and deciding_stage(planned.variant)) or name


def _with_problem(ranking: Ranking) -> Ranking:
    if ranking.problem or ranking.chosen or not ranking.is_final:
        return ranking
    problem = (
        f'Every variant that has reached "{ranking.stage}" has diverged, so none can be chosen. '
        "Check the data, sweep lower learning rates, or promote more variants before it."
        if ranking.standings
        else f'No variant was promoted in all the stages that "{ranking.stage}" needs. Raise `promote` there.'
    )
    return ranking.model_copy(update={"problem": problem})
