"""Which of a stage's checkpoints stay, beside the last few and the milestones."""

from collections.abc import Collection
from dataclasses import dataclass

from stagewise.config.schema.sections import Recovery
from stagewise.plan.rollbacks import Rollback


@dataclass(frozen=True)
class Keeping:
    """As it stands at one step."""

    step: int
    ranked: list[int]  # the steps of the stage's validations, the best first
    count: int  # of best checkpoints to keep
    recovery: Recovery | None
    rollbacks: list[Rollback]

    def best(self, until: int) -> list[int]:
        """The steps of those that were the best at the step `until`."""
        return [step for step in self.ranked if step <= until][: self.count]

    def steps(self, saved: Collection[int], staying: Collection[int]) -> set[int]:
        """Of the `saved` steps, those to keep. `staying` are kept anyway."""
        kept = {*staying, *self.best(self.step)}
        if self.recovery is None:
            return kept
        # The next rollback goes back to this step or a later one. Other settings may replace an earlier rollback.
        reach = self.step - self.recovery.back_steps
        for target in (reach, *(rollback.at for rollback in self.rollbacks)):
            kept.update(sorted(step for step in saved if step <= target)[-1:])
        kept.update(sorted(step for step in saved if step > reach)[:1])  # which will take that one's place
        return kept.union(*(self.best(step) for step in kept))  # a stage that goes on from one needs its best ones
