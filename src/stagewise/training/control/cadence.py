"""When to validate, when to save and when a stage is over: pure decisions, given a step and a position."""

import math
from dataclasses import dataclass, replace

from stagewise.config.schema.settings import Checkpoint, Settings, Validation
from stagewise.data.position import DataPosition
from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class StageSpan:
    """A stage's range of steps, from where it actually started.

    It ends at a step or at a data position. With a length in tokens, the step is known only once it has begun.
    """

    start: int
    end: int | None
    end_position: tuple[int, int] | None = None  # an epoch, and the samples before the end in it
    tokens: int | None = None

    @classmethod
    def of(cls, settings: Settings, start: int, position: DataPosition) -> "StageSpan":
        if settings.epochs is not None:
            return cls(start, None, (position.epoch + settings.epochs, position.samples))
        if settings.steps is not None:
            return cls(start, start + settings.steps)
        return cls(start, settings.until_step, tokens=settings.tokens)

    def extended(self, end: int | None) -> "StageSpan":
        return self if end is None else replace(self, end=end, end_position=None)

    def with_tokens(self, step: int, tokens: int) -> "StageSpan":
        """The span of a stage that has trained on so many tokens by the end of `step`."""
        return self.extended(step) if self.end is None and self.tokens and tokens >= self.tokens else self

    def is_over(self, step: int, position: DataPosition) -> bool:
        """Whether the stage is at its end, or beyond it."""
        if self.end_position is None:
            return self.end is not None and step >= self.end
        return (position.epoch, position.samples) >= self.end_position

    def includes(self, step: int, position: DataPosition, batch_size: int) -> bool:
        """Whether the stage passes through this point, or ends at it. `batch_size` is that of the step before it."""
        if self.end_position is None:
            return self.end is None or step <= self.end
        return step == self.start or (position.epoch, position.samples - batch_size) < self.end_position

    @property
    def max_steps(self) -> int:
        """The end as Lightning's trainer takes it, with -1 for no limit."""
        return -1 if self.end is None or self.tokens else self.end

    @property
    def max_epochs(self) -> int:
        """The end in epochs, as Lightning's trainer takes it. A partial last epoch is included."""
        if self.end_position is None:
            return -1
        epoch, samples = self.end_position
        return epoch + 1 if samples else epoch

    def expected_end(self, step: int, position: DataPosition, steps_per_epoch: float, batch_size: int) -> int | None:
        """Return the last step, if all later epochs are as long as this one; None if they have no length."""
        if self.end_position is None:
            return self.end
        end_epoch, end_samples = self.end_position
        left = (end_epoch - position.epoch) * steps_per_epoch + math.ceil(end_samples / batch_size) - position.step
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
