"""SIGTERM and Ctrl-C as a request to finish the step, save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

INTERRUPTED = 75
"""The exit status of a process that stopped with its work saved (EX_TEMPFAIL)."""
OUT_OF_TIME = 76
"""The same, because the job's time limit was near."""


class Interrupted(BaseException):
    """Like KeyboardInterrupt, it passes through the user's `except Exception`."""

    status = INTERRUPTED


class OutOfTime(Interrupted):
    status = OUT_OF_TIME


def when_parent_dies(action: Callable[[], None]) -> None:
    """Standard input is the parent's pipe, which then closes."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        while os.read(pipe, 1):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def on_stop_signal(action: Callable[[], None]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        action()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class StopRequest:
    """Until training has begun there is nothing to save, and a request takes effect at once."""

    def __init__(self) -> None:
        self.requested = False
        self.deferred = False

    def request(self) -> None:
        first, self.requested = not self.requested, True
        if first and not self.deferred:
            raise Interrupted
        if first:
            with suppress(OSError):  # not through logging, which this handler may have interrupted
                os.write(2, b"Stopping after this step.\n")

    def defer(self) -> None:
        self.deferred = True
        if self.requested:  # the exception was swallowed on its way
            raise Interrupted
