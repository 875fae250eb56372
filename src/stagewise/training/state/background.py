"""Runs one write at a time, beside training or while it waits."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from stagewise.checkpoints.snapshots import Snapshots


class BackgroundWrites:
    """The thread that writes, and the copy of the state that it writes from."""

    def __init__(self) -> None:
        self.snapshots = Snapshots()
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def submit(self, write: Callable[[dict[str, Any]], None], checkpoint: dict[str, Any], *, wait: bool) -> None:
        self.settle(wait=True)
        if wait:  # training stands still, so it needs no copy
            write(checkpoint)
        else:
            self.writing = self.thread.submit(write, self.snapshots.take(checkpoint))

    def settle(self, *, wait: bool) -> None:
        """Raise what the write in the background has raised, if it has ended. `wait` lets it end first."""
        if self.writing is not None and (wait or self.writing.done()):
            writing, self.writing = self.writing, None
            writing.result()

    def close(self) -> None:
        self.thread.shutdown()
