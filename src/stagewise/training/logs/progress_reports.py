"""How rank 0 reports progress: in log lines for the user, and in reports to its launcher."""

import dataclasses
import json
import logging
import os
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from stagewise.store.metrics_table import is_setting
from stagewise.terminal import SECONDS_BETWEEN_LINES, duration_text

log = logging.getLogger(__name__)

VARIABLE = "STAGEWISE_PROGRESS"
"""Set by a launcher that reads reports."""
MARK = "\x1estagewise "
"""The prefix that marks a report in the rank's output."""

_SECONDS_BETWEEN_REPORTS = 0.5
_REPORTS_FOR_SPEED = 121  # about the last minute
_METRICS_IN_A_LINE = 8


@dataclass(frozen=True)
class Moment:
    """How far a stage had come at one time."""

    step: int
    seconds: float  # by the stage's clock

    def speed_since(self, earlier: "Moment") -> float | None:
        """Return the steps per second."""
        steps, seconds = self.step - earlier.step, self.seconds - earlier.seconds
        return steps / seconds if steps and seconds else None


@dataclass(frozen=True)
class Usage:
    """What a stage that trains on tokens has used so far."""

    tokens: int | None  # None if its earlier steps were not counted
    tokens_per_step: float  # in this attempt
    peak_memory_mb: float  # of the process that needed most

    def tokens_per_second(self, speed: float | None) -> float | None:
        return speed and speed * self.tokens_per_step


@dataclass(frozen=True)
class ProgressReport:
    """The fields of an `Attempt` that only the trainer knows."""

    first_step: int
    step: int
    end: int | None
    speed: float | None
    metrics: dict[str, float]
    tokens: int | None = None
    tokens_per_second: float | None = None
    peak_memory_mb: float | None = None


def progress_line(
    step: int, end: int | None, metrics: Mapping[str, float], speed: float | None, usage: Usage | None = None
) -> str:
    parts = [f"step {step}/{end}" if end else f"step {step}"]
    not_shown = ("epoch", "tokens") if usage else ("epoch",)
    parts += [f"{name} {value:.4g}" for name, value in metrics.items() if name not in not_shown][:_METRICS_IN_A_LINE]
    if usage and usage.tokens is not None:
        parts.append(f"{usage.tokens:,} tokens")
    if speed:
        parts.append(f"{speed:.3g} steps/s")
    if usage and speed:
        parts.append(f"{usage.tokens_per_second(speed):,.0f} tokens/s")
    if usage:
        parts.append(f"peak {usage.peak_memory_mb:,.0f} MB")
    if speed and end and end > step:
        parts.append(f"{duration_text((end - step) / speed)} left")
    return "  ".join(parts)


class ProgressReporter:
    """Logs a line every few seconds, and reports to the launcher, which draws the bar and informs `status`."""

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self.latest: dict[str, float] = {}  # each metric's last value
        self.usage: Usage | None = None
        self.last_line: Moment | None = None
        self.reported: deque[Moment] = deque(maxlen=_REPORTS_FOR_SPEED)

    def note_step(self, now: Moment, end: int | None, *, show: bool) -> None:
        """`show` asks for a line and a report now, with the validation's metrics."""
        self.last_line = self.last_line or now
        if show or now.seconds - self.last_line.seconds >= SECONDS_BETWEEN_LINES:
            metrics = {
                name: value
                for name, value in self.latest.items()
                if (show or not name.startswith("val")) and (name.startswith("lr") or not is_setting(name))
            }
            log.info("%s", progress_line(now.step, end, metrics, now.speed_since(self.last_line), self.usage))
            self.last_line = now
        if show or not self.reported or now.seconds - self.reported[-1].seconds >= _SECONDS_BETWEEN_REPORTS:
            self.reported.append(now)
            if VARIABLE in os.environ:
                sys.stderr.write(f"{MARK}{json.dumps(dataclasses.asdict(self._report(now, end)))}\n")

    def _report(self, now: Moment, end: int | None) -> ProgressReport:
        speed, usage = now.speed_since(self.reported[0]), self.usage
        report = ProgressReport(self.first_step, now.step, end, speed, self.latest)
        if usage is None:
            return report
        return dataclasses.replace(
            report,
            tokens=usage.tokens,
            tokens_per_second=usage.tokens_per_second(speed),
            peak_memory_mb=usage.peak_memory_mb,
        )
