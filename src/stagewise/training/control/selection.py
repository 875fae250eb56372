"""Scores each validation, keeps track of the best, and runs the monitors that end a stage or extend it.

Monitors keep no state, so there is none to resume.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from stagewise.config.instantiate import build_callable
from stagewise.config.names import DURING_TRAINING, VALIDATION_ONLY, VALIDATION_PREFIX, find_metric, suggest_metric
from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError
from stagewise.training.lightning.internals import is_accumulating
from stagewise.training.parallel.process_group import ProcessGroup

OUT_OF_MINUTES = "stopping.max_minutes"


@dataclass(frozen=True)
class ValidationResult:
    """One validation during training. Checkpoints store these fields."""

    step: int
    score: float  # higher is better
    metrics: dict[str, float]
    training_loss: float | None = None  # its mean since the validation before


@dataclass(frozen=True)
class History:
    """What a monitor gets."""

    validations: Sequence[ValidationResult]
    steps: int  # that this stage has trained
    at_end: bool  # whether it has reached its length

    def since_best(self, min_delta: float = 0) -> int:
        """How many validations have followed the last one that gained more than `min_delta`."""
        best = 0
        for index, validation in enumerate(self.validations):
            if validation.score > self.validations[best].score + min_delta:
                best = index
        return len(self.validations) - 1 - best


def _at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int | float) or count < least or count % 1:
            raise StagewiseError(f"A monitor's {name} is {count!r}, but must be a whole number from {least}.")


@dataclass
class NoImprovement:
    """Ends the stage after `patience` validations without a gain of more than `min_delta`."""

    patience: int
    min_delta: float = 0

    def __post_init__(self) -> None:
        _at_least(1, patience=self.patience)

    def __call__(self, history: History) -> str | None:
        ended = history.since_best(self.min_delta) >= self.patience
        return f"no improvement in {self.patience} validations" if ended else None


@dataclass
class Plateau:
    """Ends the stage when the last `window` scores are within `tolerance` of each other."""

    window: int
    tolerance: float

    def __post_init__(self) -> None:
        _at_least(2, window=self.window)

    def __call__(self, history: History) -> str | None:
        scores = [validation.score for validation in history.validations[-int(self.window) :]]
        ended = len(scores) == self.window and max(scores) - min(scores) <= self.tolerance
        return f"a plateau: the score stayed within {self.tolerance:g} for {self.window} validations" if ended else None


@dataclass
class Overfitting:
    """Ends the stage after `patience` validations with a worse score, but a lower training loss, than the best."""

    patience: int

    def __post_init__(self) -> None:
        _at_least(1, patience=self.patience)

    def __call__(self, history: History) -> str | None:
        if (since := history.since_best()) < self.patience:
            return None
        best, recent = history.validations[-1 - since], history.validations[-int(self.patience) :]
        ended = all(now.score < best.score and (now.training_loss or 0) < (best.training_loss or 0) for now in recent)
        return f"overfitting: a lower training loss and a worse score in {self.patience} validations" if ended else None


@dataclass
class Extend:
    """Adds `steps` while one of the last `patience` validations is the best, until the stage has `max_steps`."""

    steps: int
    max_steps: int
    patience: int = 1
    min_delta: float = 0

    def __post_init__(self) -> None:
        _at_least(1, steps=self.steps, max_steps=self.max_steps, patience=self.patience)

    def __call__(self, history: History) -> int | None:
        if not history.at_end or history.since_best(self.min_delta) >= self.patience:
            return None
        return max(0, int(min(self.steps, self.max_steps - history.steps)))


class Selection(Callback):
    """A stage's validations so far, and its monitors' decisions. It is a callback so that it sees the training loss."""

    def __init__(
        self, settings: Settings, process_group: ProcessGroup, saved: Mapping[str, Any], *, in_order: bool
    ) -> None:
        """`saved` is the result of `dump`, or part of it. `in_order` sums the ranks' losses as one process would."""
        self.in_order = in_order
        self.unjoined_losses: list[Tensor] = []  # of this process's micro-batches
        self.settings = settings
        self.process_group = process_group
        self.monitors = [build_callable(spec) for spec in settings.monitors]
        self.validations = [ValidationResult(**entry) for entry in saved.get("validations", ())]
        self.ended_by: str | None = saved.get("ended_by")
        self.extended_to: int | None = saved.get("extended_to")
        self.only_for_end: list[int] = list(saved.get("only_for_end", ()))  # steps validated only as they were last
        self.first_end: int | None = saved.get("first_end")  # the step at which it reached its planned length
        self.seconds: float = saved.get("seconds", 0)  # of training, over all attempts
        # This rank's training loss since the last validation. If the process count has changed, each gets the mean.
        totals = saved.get("loss_totals") or [0.0]
        has_same_processes = len(totals) == process_group.size
        self.loss_total: Any = totals[process_group.rank] if has_same_processes else sum(totals) / len(totals)
        self.loss_steps: int = saved.get("loss_steps", 0)

    def dump(self) -> dict[str, Any]:
        """The state for a checkpoint. All processes call this."""
        return {
            "validations": [dataclasses.asdict(validation) for validation in self.validations],
            "ended_by": self.ended_by,
            "extended_to": self.extended_to,
            "only_for_end": list(self.only_for_end),
            "first_end": self.first_end,
            "seconds": self.seconds,
            "loss_totals": self._loss_totals(),
            "loss_steps": self.loss_steps,
        }

    def _loss_totals(self) -> list[float]:
        """Totals whose mean is the training loss so far. All processes call this."""
        if not self.in_order:
            return self.process_group.gather(float(self.loss_total))
        own, self.unjoined_losses = [float(loss) for loss in self.unjoined_losses], []
        for losses_of_round in zip(*self.process_group.gather(own), strict=True):
            for loss in losses_of_round:
                self.loss_total += loss
        return [self.loss_total]

    def add_seconds(self, seconds: float) -> None:
        self.seconds += seconds

    def end_stage(self, reason: str) -> None:
        self.ended_by = reason

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):  # Lightning has divided it by the accumulation
            if self.in_order:
                self.unjoined_losses.append(loss.detach().double().mean())
            else:
                self.loss_total = self.loss_total + loss.detach().double().mean()
            if not is_accumulating(trainer):
                self.loss_steps += 1

    def score(self, step: int, logged: Mapping[str, Tensor]) -> None:
        """Score the validation that has just ended, using rank 0's metrics. All ranks call this."""
        metrics = self.process_group.gather({name: float(value) for name, value in logged.items()})[0]
        training_loss = self._take_training_loss()
        weights = self.settings.score_weights
        logged_as = {name: self._logged_as(name, metrics) for name in weights}
        if None in logged_as.values():  # and nothing needs a score
            return
        score = sum(weight * metrics[str(logged_as[name])] for name, weight in weights.items())
        kept = {name: value for name, value in metrics.items() if name.startswith("val") or name in logged_as.values()}
        self.validations.append(ValidationResult(step, -math.inf if math.isnan(score) else score, kept, training_loss))

    def _take_training_loss(self) -> float | None:
        """The mean over all processes and all steps since the last call."""
        totals, steps = self._loss_totals(), self.loss_steps
        self.loss_total, self.loss_steps = 0.0, 0
        return sum(totals) / len(totals) / steps if steps else None

    def _logged_as(self, name: str, metrics: Mapping[str, float]) -> str | None:
        found = find_metric(name, metrics, DURING_TRAINING if self.settings.score else VALIDATION_ONLY)
        if found is None and (self.settings.needs_score or self.settings.score):
            hint = suggest_metric(VALIDATION_PREFIX + name, metrics)
            name = name if self.settings.score else VALIDATION_PREFIX + name
            raise StagewiseError(f'The score needs "{name}", which validation does not log.{hint} Set `score`.')
        return found

    def ranked(self, after: int = -1) -> list[ValidationResult]:
        """Return the validations after a step, best first. Ties go to the earliest."""
        return sorted((entry for entry in self.validations if entry.step > after), key=lambda entry: -entry.score)

    def steps_to_keep(self, start: int) -> list[int]:
        """The steps after `start` whose checkpoints `keep_best` or `select: best` need, the best first."""
        return [entry.step for entry in self.ranked(start)[: self.count_to_keep]] if self.count_to_keep else []

    @property
    def count_to_keep(self) -> int:
        return max(self.settings.checkpoint.keep_best, 1 if self.settings.select == "best" else 0)

    def consult_monitors(self, step: int, start: int, at_end: bool) -> None:
        """Let the monitors set `ended_by` or `extended_to`. Ending takes precedence."""
        if at_end and self.first_end is None:
            self.first_end = step
        reason, added = _verdict(self.monitors, self.settings, History(tuple(self.validations), step - start, at_end))
        self.ended_by = reason or self.ended_by
        self.extended_to = step + added if added else self.extended_to


def _verdict(monitors: Sequence[Any], settings: Settings, history: History) -> tuple[str | None, int]:
    """Return the monitors' reason to end the stage, or the steps that they add."""
    answers = [monitor(history) for monitor in monitors]
    if wrong := [answer for answer in answers if not (answer is None or type(answer) in (str, int))]:
        raise StagewiseError(f"A monitor returned {wrong[0]!r}. It must be a reason to end, steps to add, or None.")
    reasons = [answer for answer in answers if isinstance(answer, str) and answer]
    if reasons and history.steps >= settings.stopping.min_steps:
        return reasons[0], 0
    added = max((answer for answer in answers if isinstance(answer, int)), default=0)
    return None, max(0, added) if history.at_end and not settings.debug else 0


def replayed(
    saved: Mapping[str, Any], settings: Settings, start: int, step: int, end: int | None
) -> dict[str, Any] | None:
    """Return the state that a stage of another length has at `step`, or None if it validates or ends otherwise.

    `saved` is the stored state at that step. `end` is where that stage reaches its planned length; None if later.
    """
    monitors = [build_callable(spec) for spec in settings.monitors]
    validations = [ValidationResult(**entry) for entry in saved.get("validations", ())]
    own = [(count, one.step) for count, one in enumerate(validations, 1) if one.step > start]
    first_end, extended_to, reason = end, None, None
    for count, at in own:
        if reason or (end is not None and at > end) or (at != end and at in saved.get("only_for_end", ())):
            return None
        reason, added = _verdict(monitors, settings, History(tuple(validations[:count]), at - start, at == end))
        if added:
            end = extended_to = at + added
    is_validated = bool(own) and own[-1][1] == step
    if (end is not None and end < step) or (
        not is_validated and (reason or (end == step > start and settings.selects))
    ):
        return None
    if saved.get("ended_by") == OUT_OF_MINUTES:
        reason = OUT_OF_MINUTES
    elif saved.get("ended_by") and not reason:
        return None
    first_end = first_end if first_end is not None and first_end <= step else None
    return {**saved, "ended_by": reason, "extended_to": extended_to, "first_end": first_end}
