"""The data that a stage passes over, by `skip` or after a rollback, and what `recovery` remembers."""

import logging
from typing import Any

from stagewise.plan.rollbacks import skipped_steps
from stagewise.training.control.loss_watch import LossWatch
from stagewise.training.state.parts import Fields, StateContext, StatePart

log = logging.getLogger(__name__)


class SkipState(StatePart):
    """A skip follows its step's checkpoint, so that checkpoint serves with and without it."""

    def __init__(self, context: StateContext, loss_watch: LossWatch) -> None:
        super().__init__(context)
        self.loss_watch = loss_watch
        start_point = context.start_point
        self.made = dict(start_point.saved.skipped) if start_point.is_resume else {}
        self.planned = skipped_steps([*context.stage.settings.skip, *start_point.rollbacks])

    def is_due(self) -> bool:
        step = self.context.loop.step
        return step in self.planned and step not in self.made

    def take(self) -> int:
        """The number of steps' data to pass over now."""
        step = self.context.loop.step
        self.made[step] = self.planned[step]
        log.info("Passing over the data of %d step(s) after step %d.", self.made[step], step)
        return self.made[step]

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {
            "skipped": dict(self.made),
            "rollbacks": [rollback.model_dump() for rollback in self.context.start_point.rollbacks],
            "losses": self.loss_watch.dump(),
        }
