"""Decides when `recovery` rolls back, and whether given settings would reproduce a stored result's rollbacks.

`recovery` is not fingerprinted. A result records its rollbacks, and is valid for any settings that give the same ones.
"""

from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict

from stagewise.config.schema.sections import Recovery, Skip

RECOVERY = "recovery"
"""The condition's name. Its value is JSON: `Recovery` in the plan, and `RollbackHistory` in a result's record."""
BACK_STEPS = "back_steps"
"""The condition of a step such as `base@4000` that was taken before its stage's end, as no rollback could reach it."""


class Rollback(BaseModel):
    """One bad loss, and the step that training rolled back to."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    step: int  # whose loss was bad
    loss: float | None  # None if it was not finite, as is `deviations`
    deviations: float | None  # standard deviations above the recent losses
    highest: float  # the highest `deviations` of any earlier loss
    earliest: int  # the stage's start, or the `at` of the rollback before
    at: int
    steps: int  # the number of steps whose data is skipped at `at`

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
    """A stage's rollbacks so far, and its largest loss spike that caused none."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    rollbacks: list[Rollback] = []
    highest: float = 0  # the highest `deviations` of any loss that was trained on

    def follows_from(self, recovery: Recovery | None) -> bool:
        if recovery is None:
            return not self.rollbacks
        has_same_rollbacks = all(rollback.follows_from(recovery) for rollback in self.rollbacks)
        return has_same_rollbacks and len(self.rollbacks) <= recovery.limit and not is_alarm(recovery, self.highest)

    def leads_to(self, later: Self) -> bool:
        """Whether a stage with this history could go on to have the later one."""
        further = later.rollbacks[len(self.rollbacks) :]
        has_passed_the_next = bool(further) and self.highest > further[0].highest
        return later.rollbacks[: len(self.rollbacks)] == self.rollbacks and not has_passed_the_next


def recovers_differently(recorded: Mapping[str, str], conditions: Mapping[str, str]) -> bool:
    """Whether a stage with these conditions would roll back differently than the stored result did."""
    if RECOVERY not in recorded:
        return False
    recovery = Recovery.model_validate_json(conditions[RECOVERY]) if RECOVERY in conditions else None
    return not RollbackHistory.model_validate_json(recorded[RECOVERY]).follows_from(recovery)


def skipped_steps(skips: Iterable[Skip | Rollback], before: int | None = None) -> dict[int, int]:
    """Map each step to the number of steps whose data is skipped after it, for the skips earlier than `before`."""
    counts: dict[int, int] = {}
    for skip in sorted(skips, key=lambda skip: skip.at):
        if before is None or skip.at < before:
            counts[skip.at] = counts.get(skip.at, 0) + skip.steps
    return counts
