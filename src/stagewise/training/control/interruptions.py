"""Stopping before the end: on a signal or near a time limit, a stage finishes its step, saves and raises."""

import os
from contextlib import suppress

DIVERGED = 74
"""The exit status of a job whose variant has diverged in a search."""
INTERRUPTED = 75
"""The exit status of a process that stopped with its work saved (EX_TEMPFAIL)."""
OUT_OF_TIME = 76
"""The exit status of a process that saved and stopped because the job's time limit was near."""
RESTART_REQUESTED = 77
"""The exit status of a process that asks the launcher to start all of them again."""
VARIABLE = "STAGEWISE_DEADLINE"
"""Holds the time limit as a Unix time, which the launcher passes to rank 0."""

_SLACK_SECONDS = 10
_SAFETY = 1.5


class Interrupted(BaseException):
    """Training was stopped on request. Like KeyboardInterrupt, this passes through the user's `except Exception`."""

    status = INTERRUPTED


class OutOfTime(Interrupted):
    """Training was stopped ahead of the job's time limit."""

    status = OUT_OF_TIME


class RolledBack(Interrupted):
    """Training was stopped at a bad loss. `run_stage` continues it from an earlier step."""


class RestartRequested(Interrupted):
    """Training hit an operation without a deterministic kernel, and must restart from its last checkpoint."""

    status = RESTART_REQUESTED


class StopRequest:
    """Handles a stop signal. Before training has begun there is nothing to save, so it stops at once."""

    def __init__(self) -> None:
        self.requested = False
        self.is_deferred = False

    def request(self) -> None:
        """The signal handler."""
        if self.requested:
            return
        self.requested = True
        if not self.is_deferred:
            raise Interrupted
        with suppress(OSError):  # not through logging, which this handler may have interrupted
            os.write(2, b"Stopping after this step.\n")

    def defer(self) -> None:
        """From here on, a request waits for the end of a step."""
        self.is_deferred = True
        if self.requested:  # something has swallowed the exception
            raise Interrupted


class Deadline:
    """Estimates from the steps and saves so far how much time a last save needs."""

    def __init__(self, end: float, now: float) -> None:
        self.end = end
        self.halfway = (now + end) / 2
        self.last: float | None = None  # when the last step or save ended
        self.usual_step = 0.0  # these three are seconds
        self.longest_step = 0.0
        self.save: float | None = None

    def note_step(self, now: float) -> None:
        """Time the step that ends now. The first one is left out, as it may include compiling."""
        if self.last is not None:
            seconds = now - self.last
            self.longest_step = max(self.longest_step, seconds)  # with a validation, say
            self.usual_step = 0.9 * self.usual_step + 0.1 * seconds if self.usual_step else seconds
        self.last = now

    def note_save(self, began: float, now: float, in_background: float = 0) -> None:
        """Time a save. A write in the background counts twice, as a last save may first have to wait for one."""
        self.save = max(self.save or 0, now - began + 2 * in_background)
        self.last = now

    def wants_trial_save(self, now: float) -> bool:
        """Whether to save now, only to learn how long that takes."""
        return self.save is None and now >= self.halfway

    def is_near(self, now: float) -> bool:
        """Whether to save and stop now. Several processes take one more step to agree, and either step may be long."""
        needed = self.longest_step + self.usual_step + (self.save or 0)
        return now + _SLACK_SECONDS + _SAFETY * needed >= self.end
