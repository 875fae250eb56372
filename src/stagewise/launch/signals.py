"""How a process learns that it is to stop: by SIGTERM or Ctrl-C, or because its parent has died."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


def when_parent_dies(action: Callable[[], None]) -> None:
    """Call `action` in a thread when standard input, a pipe from the parent, closes."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        while os.read(pipe, 1):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def on_stop_signal(action: Callable[[], None]) -> Iterator[None]:
    """Context in which SIGTERM and SIGINT call `action`. It has no effect outside the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        action()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
