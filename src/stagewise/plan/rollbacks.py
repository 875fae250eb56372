"""What `recovery` does at a bad loss, and whether it would have done what a stored result says.

`recovery` is in no fingerprint. A result records its rollbacks, and stands for all settings that would make the same.
"""

from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict

from stagewise.config.schema.sections import Recovery, Skip

RECOVERY = "recovery"
"""The condition: a stage's settings in the plan, and a `History` in a result's record. Both are JSON."""


class Rollback(BaseModel):
    """One bad loss, and where training went on."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    step: int  # whose loss was bad
    loss: float | None  # None, like the next, if it was not finite
    deviations: float | None  # by how many standard deviations it lay above the recent ones
    highest: float  # the most by which a loss before it did
    earliest: int  # the stage's start, or the `at` of the rollback before
    at: int
    steps: int  # skipped there

    @classmethod
    def of(
        cls, recovery: Recovery, step: int, loss: float | None, deviations: float | None, highest: float, earliest: int
    ) -> Self:
        at = min(step - 1, max(earliest, step - 1 - recovery.back_steps))
        found = {"step": step, "loss": loss, "deviations": deviations, "highest": highest, "earliest": earliest}
        return cls.model_validate({**found, "at": at, "steps": recovery.skip_steps})

    def follows_from(self, recovery: Recovery) -> bool:
        is_first_alarm = is_alarm(recovery, self.deviations) and not is_alarm(recovery, self.highest)
        again = self.of(recovery, self.step, self.loss, self.deviations, self.highest, self.earliest)
        return is_first_alarm and again == self

    @property
    def cause(self) -> str:
        if self.deviations is None:
            return f"the loss of step {self.step} was not finite"
        return (
            f"the loss of step {self.step} was {self.loss:.4g}, "
            f"{self.deviations:.3g} standard deviations above the recent ones"
        )

    def __str__(self) -> str:
        return f"went back to step {self.at} and skipped the data of {self.steps} step(s), as {self.cause}"


def is_alarm(recovery: Recovery, deviations: float | None) -> bool:
    return deviations is None or (recovery.spike is not None and deviations > recovery.spike)


class RollbackHistory(BaseModel):
    """All that `recovery` has seen of a stage so far."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    rollbacks: list[Rollback] = []
    highest: float = 0  # the most standard deviations by which a loss that was trained on lay above the recent ones

    def follows_from(self, recovery: Recovery | None) -> bool:
        if recovery is None:
            return not self.rollbacks
        has_same_rollbacks = all(rollback.follows_from(recovery) for rollback in self.rollbacks)
        return has_same_rollbacks and len(self.rollbacks) <= recovery.limit and not is_alarm(recovery, self.highest)


def recovers_otherwise(recorded: Mapping[str, str], conditions: Mapping[str, str]) -> bool:
    """Whether a stage with these conditions would make other rollbacks than a stored result has."""
    if RECOVERY not in recorded:
        return False
    recovery = Recovery.model_validate_json(conditions[RECOVERY]) if RECOVERY in conditions else None
    return not RollbackHistory.model_validate_json(recorded[RECOVERY]).follows_from(recovery)


def skipped_steps(skips: Iterable[Skip | Rollback], before: int | None = None) -> dict[int, int]:
    """By step, how many steps' data is passed over after it. The state at a step has only the skips `before` it."""
    counts: dict[int, int] = {}
    for skip in sorted(skips, key=lambda skip: skip.at):
        if before is None or skip.at < before:
            counts[skip.at] = counts.get(skip.at, 0) + skip.steps
    return counts
