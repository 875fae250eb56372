"""When to validate, when to save and when a stage is over: pure decisions, given a step and a position."""

import math
from dataclasses import dataclass

from stagewise.config.schema.settings import Checkpoint, Settings, Validation
from stagewise.data.position import DataPosition
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class StageSpan:
    """A stage's range of steps, from where it actually started. It ends either at a step or at a data position."""

    start: int
    end: int | None
    end_position: tuple[int, int] | None  # an epoch, and a step within it

    @classmethod
    def of(cls, settings: Settings, start: int, position: DataPosition) -> "StageSpan":
        if settings.epochs is not None:
            return cls(start, None, (position.epoch + settings.epochs, position.step))
        if settings.steps is not None:
            return cls(start, start + settings.steps, None)
        return cls(start, settings.until_step, None)

    def extended(self, end: int | None) -> "StageSpan":
        return self if end is None else StageSpan(self.start, end, None)

    def is_over(self, step: int, position: DataPosition) -> bool:
        """Whether the stage is at its end, or beyond it."""
        if self.end_position is None:
            return step >= (self.end or 0)
        return (position.epoch, position.step) >= self.end_position

    def includes(self, step: int, position: DataPosition) -> bool:
        """Whether the stage passes through this point, or ends at it."""
        if self.end_position is None:
            return step <= (self.end or 0)
        return (position.epoch, position.step) <= self.end_position

    @property
    def max_steps(self) -> int:
        """The end as Lightning's trainer takes it, with -1 for no limit."""
        return -1 if self.end is None else self.end

    @property
    def max_epochs(self) -> int:
        """The end in epochs, as Lightning's trainer takes it. A partial last epoch is included."""
        if self.end_position is None:
            return -1
        epoch, step = self.end_position
        return epoch + 1 if step else epoch

    def expected_end(self, step: int, position: DataPosition, steps_per_epoch: float) -> int | None:
        """Return the last step, if all later epochs are as long as this one; None if they have no length."""
        if self.end_position is None:
            return self.end
        end_epoch, end_step = self.end_position
        left = (end_epoch - position.epoch) * steps_per_epoch + end_step - position.step
        return step + int(left) if math.isfinite(left) else None


def validation_is_due(
    settings: Validation, step: int, position: DataPosition, ends_epoch: bool, epoch_steps: int | None
) -> bool:
    """Whether to validate after the step that ends at `step` and `position`. The caller watches `every_minutes`."""
    if settings.every_steps and step % settings.every_steps == 0:
        return True
    if not settings.every_epochs and (settings.every_steps or settings.every_minutes):
        return False
    every = settings.every_epochs or 1
    if every >= 1:
        return ends_epoch and (position.epoch + 1) % int(every) == 0
    if epoch_steps is None:
        raise StagewiseError(
            "validation.every_epochs is a fraction, but the training stream has no length. Use every_steps."
        )
    interval = epoch_steps * every
    return int(position.step / interval + 1e-9) > int((position.step - 1) / interval + 1e-9)


def is_milestone(settings: Checkpoint, step: int) -> bool:
    return step in settings.milestones or bool(settings.keep_every_steps and step % settings.keep_every_steps == 0)


def checkpoint_is_due(settings: Checkpoint, step: int, position: DataPosition) -> bool:
    """Whether to save after this step. The caller watches `every_minutes`."""
    by_step = settings.every_steps and step % settings.every_steps == 0
    by_epoch = settings.every_epochs and position.step == 0 and position.epoch % settings.every_epochs == 0
    return bool(by_step or by_epoch or is_milestone(settings, step))
