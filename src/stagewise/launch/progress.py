"""Shows a stage's progress in a terminal, and saves it for `stagewise status`."""

import json
import re
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.store.attempts import Attempt, save_attempt
from stagewise.store.folders import StageFolder
from stagewise.training.logs.progress_reports import MARK, progress_line

_SECONDS_BETWEEN_WRITES = 3
_ROUTINE = re.compile(r"\[[^\]]*\] step \d+(?!.*  val)")


class ProgressDisplay:
    """Reads rank 0's progress reports, draws a bar in a terminal, and updates the attempt's file."""

    def __init__(self, folder: StageFolder, stage: Stage) -> None:
        self.folder = folder
        self.stage = stage
        resources = stage.settings.resources
        gpus = resources.world_size if stage.settings.uses_gpus else 0
        nodes = resources.min_nodes if stage.changes_size else None
        self.attempt = Attempt(number=folder.record().attempts, gpus=gpus, nodes=nodes, began=time.time())
        self.began = time.monotonic()
        self.written = 0.0  # when the attempt's file was last written
        self.bar: Any = None
        self.lock = threading.Lock()  # each rank's output comes in a thread of its own

    def take_report(self, text: str) -> str:
        """Process the progress report at the end of a line, if there is one, and return the line without it."""
        text, marked, report = text.partition(MARK)
        with self.lock, suppress(ValueError, OSError):
            if marked:
                now = time.monotonic() - self.began
                times = {"first_step_after": self.attempt.first_step_after or now, "last_step_after": now}
                self.attempt = self.attempt.model_copy(update={**json.loads(report), **times})
                if time.monotonic() - self.written >= _SECONDS_BETWEEN_WRITES:
                    self._write()
                if sys.stderr.isatty():
                    self._draw()
        return text

    def show(self, text: str) -> None:
        """Print a line of output, above the bar if there is one."""
        with self.lock, suppress(OSError, ValueError):  # a closed terminal must not end training
            if not hasattr(sys.stderr, "buffer"):  # as in a notebook
                sys.stderr.write(text)
            elif self.bar is None:
                sys.stderr.buffer.write(text.encode())
                sys.stderr.buffer.flush()
            elif not _ROUTINE.match(text):  # the bar says the same
                self.bar.write(text, sys.stderr, end="")

    def close(self) -> None:
        with self.lock, suppress(OSError):
            self._write()
            if self.bar is not None:
                self.bar.close()

    def _write(self) -> None:
        self.written = time.monotonic()
        with suppress(StagewiseError):  # a full disk is reported where it matters
            save_attempt(self.folder, self.attempt.model_copy(update={"seconds": self.written - self.began}))

    def _draw(self) -> None:
        from tqdm import tqdm

        now = self.attempt
        if self.bar is None:
            layout = "{desc} |{bar}| {n}/{total}{postfix}" if now.end else "{desc} step {n}{postfix}"
            self.bar = tqdm(desc=self.stage.key, bar_format=layout, dynamic_ncols=True, leave=False)
        losses = dict([(name, value) for name, value in now.metrics.items() if "loss" in name][:2])
        self.bar.n, self.bar.total = now.step, now.end
        self.bar.set_postfix_str(progress_line(now.step or 0, now.end, losses, now.speed).partition("  ")[2])
