"""When to validate, when to save and when a stage is over: pure decisions, given step, place and time."""

from dataclasses import dataclass

from stagewise.config.schema.settings import Checkpoint, Settings, Validation
from stagewise.data.position import DataPosition
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class StageSpan:
    """A stage's length, counted from where it really started."""

    start: int
    end: int | None  # a step, or else
    end_position: tuple[int, int] | None  # an epoch and a step within it

    @classmethod
    def of(cls, settings: Settings, start: int, position: DataPosition) -> "StageSpan":
        if settings.epochs is not None:
            return cls(start, None, (position.epoch + settings.epochs, position.step))
        return cls(start, start + settings.steps if settings.steps is not None else settings.until_step, None)

    def extended(self, end: int | None) -> "StageSpan":
        return self if end is None else StageSpan(self.start, end, None)

    def overshoot(self, step: int, epoch: int, step_in_epoch: int) -> int:
        """Below zero before the end, zero at it, above zero beyond it."""
        if self.end_position is None:
            return step - (self.end or 0)
        return (epoch - self.end_position[0]) or (step_in_epoch - self.end_position[1])


def validation_is_due(
    settings: Validation, step: int, position: DataPosition, ends_epoch: bool, epoch_steps: int | None
) -> bool:
    """For the step that ends at `step` and `position`. `every_minutes` is the caller's to watch."""
    if settings.every_steps and step % settings.every_steps == 0:
        return True
    every = settings.every_epochs or (None if settings.every_steps or settings.every_minutes else 1)
    if every is None:
        return False
    if every >= 1:
        return ends_epoch and (position.epoch + 1) % int(every) == 0
    if epoch_steps is None:
        raise StagewiseError(
            "validation.every_epochs is a fraction, but the training stream has no length. Use every_steps."
        )
    stretch = epoch_steps * every
    return int(position.step / stretch + 1e-9) > int((position.step - 1) / stretch + 1e-9)


def is_milestone(settings: Checkpoint, step: int) -> bool:
    return step in settings.milestones or bool(settings.keep_every_steps and step % settings.keep_every_steps == 0)


def checkpoint_is_due(settings: Checkpoint, step: int, position: DataPosition) -> bool:
    """Between two steps. `every_minutes` is the caller's to watch."""
    by_step = settings.every_steps and step % settings.every_steps == 0
    by_epoch = settings.every_epochs and position.step == 0 and position.epoch % settings.every_epochs == 0
    return bool(by_step or by_epoch or is_milestone(settings, step))
