"""Decides after each step whether the stage validates, saves, stops or continues."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from stagewise.data.position import DataPosition
from stagewise.plan.stages import Stage
from stagewise.training.control import cadence
from stagewise.training.control.cadence import StageSpan
from stagewise.training.control.interruptions import Deadline, Interrupted, OutOfTime, StopRequest
from stagewise.training.control.selection import OUT_OF_MINUTES, Selection
from stagewise.training.parallel.process_group import ProcessGroup

log = logging.getLogger(__name__)

_SECONDS_AFTER_SIGNAL = 10  # a third of Slurm's usual KillWait
_SECONDS_TO_LEAVE = 8


class Requests(NamedTuple):
    """What one rank requests, based on its own signals and clock. All ranks act on a request from any of them."""

    stop: bool
    out_of_time: bool
    trial_save: bool  # to learn how long a save takes
    timed_save: bool
    budget_spent: bool
    timed_validation: bool


@dataclass(frozen=True)
class Decision:
    """What follows a step."""

    ends_stage: bool = False
    saves: bool = False
    waits_for_save: bool = False
    interruption: type[Interrupted] | None = None  # to raise after the save


@dataclass
class LastTimes:
    """When each of these last happened, by the stage's clock."""

    step: float
    validation: float
    save: float


class Controller:
    """Holds what the decisions of one attempt depend on. It changes nothing outside itself."""

    def __init__(
        self,
        stage: Stage,
        span: StageSpan,
        selection: Selection,
        process_group: ProcessGroup,
        stop: StopRequest,
        deadline: Deadline,
        clock: Callable[[], float],
    ) -> None:
        self.settings = stage.settings
        self.checkpointing = stage.checkpointing
        self.stops_at = stage.stops_at
        self.planned_span = span
        self.selection = selection
        self.process_group = process_group
        self.stop = stop
        self.deadline = deadline
        self.clock = clock
        self.last = LastTimes(step=0, validation=0, save=0)  # until `start`
        self.timed_validation_is_due = False
        self.tokens = 0  # of the stage, if its length is in tokens
        self.step_tokens = 0.0  # their moving average in a step
        self.step_validates = False
        self.step_seconds = 0.0  # duration of the last step

    @property
    def span(self) -> StageSpan:
        """The stage's length, with what monitors have added."""
        return self.planned_span.extended(self.selection.extended_to)

    def is_over(self, step: int, position: DataPosition) -> bool:
        """Whether the stage is at its end, or at the requested step, as for `base@4000`."""
        return self.span.is_over(step, position) or step == self.stops_at

    def start(self) -> None:
        """Start the clocks. From here on there is work to save, so a stop signal waits for the end of a step."""
        now = self.clock()
        self.last = LastTimes(step=now, validation=now, save=now)
        self.stop.defer()

    def note_tokens(self, step: int, before: int, after: int) -> None:
        """The coming step takes the stage's tokens from `before` to `after`."""
        self.planned_span = self.planned_span.with_tokens(step, after)
        self.tokens = after
        self.step_tokens = 0.9 * self.step_tokens + 0.1 * (after - before) if self.step_tokens else after - before

    def expected_end(self, step: int, position: DataPosition, steps_per_epoch: float, batch_size: int) -> int | None:
        """Return the last step, if all later steps and epochs are like the current ones; None if that is unknown."""
        span = self.span
        if span.end is None and span.tokens and self.step_tokens:
            return step + math.ceil((span.tokens - self.tokens) / self.step_tokens)
        return span.expected_end(step, position, steps_per_epoch, batch_size)

    def plan_validation(self, step: int, position: DataPosition, ends_epoch: bool, epoch_steps: int | None) -> bool:
        """Decide whether to validate after the coming step, which ends at `step` and `position`."""
        is_last = self.span.is_over(step, position.next_epoch() if ends_epoch else position)
        is_due = self.timed_validation_is_due or cadence.validation_is_due(
            self.settings.validation, step, position, ends_epoch, epoch_steps
        )
        if self.settings.selects and is_last and not is_due:
            self.selection.only_for_end.append(step)
        self.step_validates = is_due or (self.settings.selects and is_last)
        return self.step_validates

    def note_step(self) -> bool:
        """Count the time of the step that has just ended. Returns whether it was validated."""
        now = self.clock()
        self.step_seconds = now - self.last.step
        self.selection.add_seconds(self.step_seconds)
        self.last.step = now
        validated = self.step_validates
        self.step_validates = False
        return validated

    def judge_validation(self, step: int, position: DataPosition, metrics: Mapping[str, Tensor]) -> bool:
        """Score the step's validation, and ask the monitors. Returns whether one of them ends the stage."""
        self.last.validation = self.last.step
        before = self.span
        self.selection.score(step, metrics)
        self.selection.consult_monitors(step, before.start, before.is_over(step, position))
        if self.span != before:
            log.info("The score still improves, so the stage continues to step %d.", self.span.end)
        return self.selection.ended_by is not None

    def decide(self, step: int, position: DataPosition, validated: bool, end: int | None) -> Decision:
        """Decide what follows a step other than the last. All ranks call this, and get the same answer.

        `end` is the step at which the stage is expected to end.
        """
        self.deadline.note_step(self.last.step)
        requests = Requests(*self.process_group.any_process(self._requests(self.last.step)))
        self.timed_validation_is_due = requests.timed_validation
        if requests.budget_spent:
            self.selection.end_stage(OUT_OF_MINUTES)
            return Decision(ends_stage=True)
        if requests.stop:
            return Decision(saves=True, waits_for_save=True, interruption=Interrupted)
        if requests.out_of_time:
            return Decision(saves=True, waits_for_save=True, interruption=OutOfTime)
        if requests.trial_save:
            return Decision(saves=True, waits_for_save=True)
        is_among_best = validated and step in self.steps_to_keep()
        is_due = cadence.checkpoint_is_due(self.checkpointing, step, position)
        # A longer stage would not validate at this one's end, and so can continue only from before it.
        every = self.settings.validation.every_steps
        if self.span.tokens and self.span.end is None:  # the end is an estimate
            precedes_end = end is not None and end <= step + 2
        else:
            precedes_end = end == step + 1 and not (every and end % every == 0)
        return Decision(
            saves=requests.timed_save or is_among_best or is_due or (self.settings.selects and precedes_end)
        )

    def _requests(self, now: float) -> Requests:
        settings = self.settings
        return Requests(
            stop=self.stop.requested,
            out_of_time=self.deadline.is_near(now),
            trial_save=self.deadline.wants_trial_save(now),
            timed_save=now - self.last.save >= _seconds(settings.checkpoint.every_minutes),
            budget_spent=self.selection.seconds >= _seconds(settings.stopping.max_minutes),
            timed_validation=now - self.last.validation >= _seconds(settings.validation.every_minutes),
        )

    def note_save(self, began: float, *, waited: bool, longest_write: float) -> None:
        """Record how long a save took. Background saves are used only once a blocking save has been timed."""
        self.last.save = self.clock()
        if waited:
            self.deadline.note_save(began, self.last.save)
        elif self.deadline.save is not None:
            self.deadline.note_save(began, self.last.save, in_background=longest_write)

    def has_time_for_step(self) -> bool:
        """Whether another step fits after the save for a stop. A kill during it would turn the stop into a failure."""
        limit = min(
            self.deadline.end - _SECONDS_TO_LEAVE,
            self.last.step + _SECONDS_AFTER_SIGNAL if self.stop.requested else math.inf,
        )
        return self.clock() + (self.deadline.usual_step or self.step_seconds) < limit

    def steps_to_keep(self) -> list[int]:
        """The steps of this stage's best checkpoints, the best first."""
        return self.selection.steps_to_keep(self.span.start)

    def best_step(self) -> int | None:
        """The step that `select: best` would make the result now."""
        if self.settings.select != "best" or self.stops_at is not None:
            return None
        return next(iter(self.steps_to_keep()), None)


def _seconds(minutes: float | None) -> float:
    return minutes * 60 if minutes else math.inf
