"""A stage's progress, as its launcher shows it in a terminal and leaves it for `stagewise status`."""

import json
import re
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.store.attempts import Attempt, save_attempt
from stagewise.store.folders import StageFolder
from stagewise.terminal import duration_text

VARIABLE = "STAGEWISE_PROGRESS"
MARK = "\x1estagewise "
"""What the first rank's reports start with."""

_SECONDS_BETWEEN_WRITES = 3
_ROUTINE = re.compile(r"\[[^\]]*\] step \d+(?!.*  val)")


def line(step: int, end: int | None, metrics: Mapping[str, float], speed: float | None) -> str:
    parts = [f"step {step}" + f"/{end}" * bool(end)]
    parts += [f"{name} {value:.4g}" for name, value in metrics.items() if name != "epoch"][:8]
    if speed:
        parts += [f"{speed:.3g} steps/s"] + [f"{duration_text(((end or 0) - step) / speed)} left"] * ((end or 0) > step)
    return "  ".join(parts)


class Progress:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.folder = stage, StageFolder(stage.fingerprint)
        resources, on_gpu = stage.settings.resources, stage.settings.trainer.accelerator != "cpu"
        self.attempt = Attempt(number=self.folder.record().attempts, gpus=resources.gpus * resources.nodes * on_gpu)
        self.began = time.monotonic()
        self.written = 0.0
        self.bar: Any = None
        self.lock = threading.Lock()  # each rank's output comes in a thread of its own

    def take(self, text: str) -> str:
        """Returns the text without the report that it may end with."""
        text, marked, report = text.partition(MARK)
        with self.lock, suppress(ValueError, OSError):
            if marked:
                self.attempt = self.attempt.model_copy(update=json.loads(report))
                if time.monotonic() - self.written >= _SECONDS_BETWEEN_WRITES:
                    self._write()
                if sys.stderr.isatty():
                    self._draw()
        return text

    def show(self, text: str) -> None:
        with self.lock, suppress(OSError, ValueError):  # a closed terminal must not end training
            if self.bar is None:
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
        self.bar.set_postfix_str(line(now.step or 0, now.end, losses, now.speed).partition("  ")[2])
