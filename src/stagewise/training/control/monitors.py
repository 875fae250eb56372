"""Monitors: functions of a stage's validations so far, which end it or make it longer.

They keep no state, so there is none to resume.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.errors import StagewiseError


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
    """Ends the stage when the last `window` scores lie within `tolerance` of each other."""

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
    """Adds `steps` while one of the last `patience` validations is the best, up to `max_steps` of the stage's own."""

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
