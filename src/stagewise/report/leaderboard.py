"""The variants of a search in the order of their success, for `status`, the report and a run's last lines."""

import math
from dataclasses import dataclass

from stagewise.config.choosing import BEST
from stagewise.errors import some_of
from stagewise.plan.choices import BEST_RULE, Ranking, Standing
from stagewise.plan.stages import Plan


@dataclass(frozen=True)
class LeaderboardRow:
    """One variant, or those that differ only in a seed. `status --json` gives these fields."""

    name: str
    variants: list[str]
    values: dict[str, int | float | str]
    scores: dict[str, float | None]  # by stage that it has reached: the scored metric, or the score if it has several
    outcome: str


def leaderboard(plan: Plan) -> list[LeaderboardRow]:
    """Variants that got further come first, and then those with the better score."""
    histories: dict[str, list[tuple[Ranking, Standing]]] = {}
    order: dict[str, list[float]] = {}
    for depth, ranking in enumerate(plan.rankings):
        for position, standing in enumerate(ranking.standings):
            histories.setdefault(standing.name, []).append((ranking, standing))
            place = {"scored": position, "waiting": len(ranking.standings), "diverged": math.inf}[standing.state]
            order[standing.name] = [-depth, place, *order.get(standing.name, ())]
    best = plan.choice(BEST_RULE)
    winner = best.given.get("variant") if best else None
    return [_row(histories[name], winner) for name in sorted(histories, key=order.__getitem__)]


def _row(history: list[tuple[Ranking, Standing]], winner: str | None) -> LeaderboardRow:
    ranking, last = history[-1]
    if winner in last.variants:
        outcome = BEST
    elif last.state == "diverged":
        outcome = "diverged"
    elif not ranking.is_final:
        outcome = "undecided"
    elif ranking.promote:
        outcome = "promoted" if last in ranking.chosen else f"dropped after {ranking.stage}"
    else:
        outcome = "finished"
    scores = {one.stage: one.value_of(standing) for one, standing in history}
    return LeaderboardRow(last.name, last.variants, last.values, scores, outcome)


def open_choices_text(plan: Plan) -> list[str]:
    """A sentence on the next choice, if it waits for variants."""
    for ranking in plan.rankings:
        if waiting := [standing.name for standing in ranking.standings if standing.state == "waiting"]:
            return [f'The choice after "{ranking.stage}" waits for the validation of {some_of(waiting)}.']
    return (
        ["The sampler has more trials to draw."]
        if any(place.name for place in plan.places) and not any(choice.problem for choice in plan.choices)
        else []
    )
