"""A request to finish the step, save and stop, and the exceptions by which training then ends."""

import os
from contextlib import suppress

INTERRUPTED = 75
"""The exit status of a process that stopped with its work saved (EX_TEMPFAIL)."""
OUT_OF_TIME = 76
"""The same, because the job's time limit was near."""
STARTS_AGAIN = 77
"""The exit status of a process that asks the launcher to start all of them again."""


class Interrupted(BaseException):
    """Training was stopped on request. Like KeyboardInterrupt, this passes through the user's `except Exception`."""

    status = INTERRUPTED


class OutOfTime(Interrupted):
    """Training was stopped ahead of the job's time limit."""

    status = OUT_OF_TIME


class RolledBack(Interrupted):
    """Training was stopped at a bad loss, and is to go on from an earlier step. `run_stage` sees to that."""


class StartsAgain(Interrupted):
    """Training has met an operation without a deterministic kernel, and is to go on from its last checkpoint."""

    status = STARTS_AGAIN


class StopRequest:
    """Takes a stop signal. Until training has begun there is nothing to save, so it then acts at once."""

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
        if self.requested:  # the exception was swallowed on its way
            raise Interrupted
