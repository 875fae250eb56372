"""Ranks variants by their validation at one stage."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from stagewise.config.names import AFTER_TRAINING, find_metric, suggest_metric
from stagewise.config.result_references import Reference
from stagewise.config.sweeps import variant_name
from stagewise.errors import StagewiseError
from stagewise.plan.choices import Ranking, Standing
from stagewise.plan.planning_context import PlannedResults
from stagewise.plan.stage_planning import StagePlanner

_ORDER = {"scored": 0, "waiting": 2, "diverged": 3}
_REPEATED = 1  # a sampler may draw the same values twice, which should not take two places


def rank(
    variants: Sequence[PlannedResults],
    stage_of: Callable[[PlannedResults], str],
    planner: StagePlanner,
    template: Ranking,
) -> Ranking:
    """Return `template` with the variants' standings. It stays final only if none of them is waiting."""
    groups = defaultdict(list)
    for planned in variants:
        groups[variant_name(planned.variant.combination.group)].append(planned)
    ordered, seen, problem = [], set(), None
    for name, members in groups.items():
        try:
            scores = [_score(planned, stage_of(planned), planner) for planned in members]
        except StagewiseError as error:
            scores, problem = [math.nan], str(error)
        standing = _standing(name, members, scores)
        values = str(members[0].variant.combination.swept)
        is_repeated = standing.state == "scored" and values in seen
        seen.add(values)
        ordered.append(((_REPEATED if is_repeated else _ORDER[standing.state], -(standing.score or 0)), standing))
    standings = [standing for _, standing in sorted(ordered, key=lambda entry: entry[0])]  # ties keep their order
    is_final = template.is_final and all(standing.state != "waiting" for standing in standings)
    return template.model_copy(update={"standings": standings, "is_final": is_final, "problem": problem})


def _standing(name: str, members: list[PlannedResults], scores: list[float | None]) -> Standing:
    known = [score for score in scores if score is not None]
    is_scored = len(known) == len(scores) and all(map(math.isfinite, known))
    return Standing(
        name=name,
        variants=[variant_name(planned.values) for planned in members],
        values=members[0].variant.combination.shown,
        state="scored" if is_scored else "waiting" if len(known) < len(scores) else "diverged",
        score=math.fsum(score / len(known) for score in known) if is_scored else None,
    )


def _score(planned: PlannedResults, name: str, planner: StagePlanner) -> float | None:
    """Return the variant's score: NaN if it has diverged, and None if it is not known yet."""
    if planned.diverged & planned.variant.upstream[name]:
        return math.nan
    if Reference(name) not in planned.by_reference:
        return None
    stage = planner.with_evaluations(name, planned)
    if (metrics := planner.context.stored.validation_of(stage)) is None:
        return None
    score = 0.0
    for metric, weight in stage.settings.score_weights.items():
        if (found := find_metric(metric, metrics, AFTER_TRAINING)) is None:
            raise StagewiseError(
                f'{stage.where("score", metric)} is scored by "{metric}", which its validation does not log.'
                f"{suggest_metric(metric, metrics)} Set `score`."
            )
        value = metrics[found]
        score += weight * (math.nan if value is None else value)
    return score
