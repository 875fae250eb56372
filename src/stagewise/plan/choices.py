"""The part of a plan that results decide: rankings, the jobs that choose, and the places that are still open."""

import functools
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from stagewise.plan.fingerprints import digest

BEST_RULE = "choose_best"


def promotion_rule(stage: str) -> str:
    return f"promote_{stage}"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Standing(_Frozen):
    """How a variant did at one stage. Variants that differ only in a seed have one together."""

    name: str
    variants: list[str]
    values: dict[str, int | float | str]  # by short key
    state: Literal["scored", "diverged", "waiting"]
    score: float | None = None  # higher is better


class Ranking(_Frozen):
    """The variants that have reached a stage, best first."""

    stage: str
    promote: int | None  # None for the stage that only names the best
    weights: dict[str, float]  # by metric
    standings: list[Standing]
    is_final: bool  # whether every variant that can reach the stage has its score
    problem: str | None = None  # why it cannot choose

    @property
    def chosen(self) -> list[Standing]:
        top = self.standings[: self.promote or 1] if self.is_final and not self.problem else []
        return [standing for standing in top if standing.state == "scored"]

    @property
    def measure(self) -> str:
        """The name of what `value_of` returns."""
        return next(iter(self.weights)) if len(self.weights) == 1 else "score"

    def value_of(self, standing: Standing) -> float | None:
        """The metric if the score has only one, or else the score."""
        if standing.score is None or len(self.weights) > 1:
            return standing.score
        return standing.score / self.weights[self.measure]


class Choice(_Frozen):
    """A job that can make its choice, as all the scores that it needs are known."""

    rule: str
    kind: Literal["sample", "promote", "best"]
    stages: list[str]  # the keys of the stages whose validations it rests on
    after: list[str] = []  # the rules of the choices that it follows
    given: dict[str, Any]  # all that decides its output
    named_at: str = ""  # the file, line and key
    problem: str | None = None

    @functools.cached_property
    def identity(self) -> str:
        return digest([self.rule, self.given, self.problem])


class Place(_Frozen):
    """A choice that cannot be made yet, or the jobs of a stage or task for a variant that is not yet known."""

    rule: str
    name: str = ""  # of the stage or task; empty for a choice
    stages: list[str] = []  # as for a choice
    after: list[str] = []  # the rules of places and choices
    note: str = ""
