"""The logger behind metrics.csv, the user's loggers and the progress lines."""

import json
import logging
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.pytorch.loggers import Logger

from stagewise.launch import progress
from stagewise.store.folders import StageFolder
from stagewise.store.metrics_table import MetricsTable
from stagewise.terminal import SECONDS_BETWEEN_LINES
from stagewise.training.logs.user_loggers import UserLoggers

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 0.5


class _Nowhere(_DummyExperiment):
    has_warned = False

    def nop(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning("The module uses self.logger.experiment, but `loggers` names none, so that is not kept.")


class MetricsLogger(Logger):
    """Collects all that a step logs, its validation and its epoch's end included, into one row."""

    def __init__(
        self,
        folder: StageFolder,
        step: int,
        earlier: list[bytes],
        forwarding: UserLoggers | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`earlier` holds the packed tables of the stages before. Only the first process has `forwarding`."""
        super().__init__()
        self.folder, self.earlier, self.forwarding, self.clock = folder, earlier, forwarding, clock
        self.table = MetricsTable(folder.metrics, step) if forwarding else None
        self.writer = ThreadPoolExecutor(1)  # so that no step waits for the disk
        self.failure: Exception | None = None
        self.row: dict[str, float] = {}
        self.latest: dict[str, float] = {}
        self.first_step = step
        self.shown: tuple[int, float] | None = None
        self.reported: list[tuple[int, float]] = []
        self.nowhere = _Nowhere()

    @property
    def name(self) -> str:
        return "stagewise"

    @property
    def version(self) -> str:
        return self.folder.fingerprint

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    def experiment(self) -> Any:
        return self.nowhere

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if name != "step":
                self.row[name] = value if isinstance(value, int) else float(value)

    def restore(self, packed: bytes) -> None:
        """From the checkpoint's copy, whatever has become of the file."""
        if self.table is not None:
            self.table.start_with([zlib.decompress(packed)])

    def absorb_earlier(self) -> None:
        """After `continue`, no folder holds the earlier rows but this one."""
        if self.table is not None:
            self.table.start_with(map(zlib.decompress, self.earlier))
        self.earlier = []

    def begin(self, step: int) -> None:
        if self.forwarding:
            self.forwarding.begin(step, self.earlier)

    def end_step(self, step: int, end: int | None, show: bool) -> None:
        if self.table is None or self.forwarding is None:
            self.row = {}
            return
        now = self.clock()
        self.shown = self.shown or (step, now)
        if self.row:
            row, self.row = self.row, {}
            if row.keys() - {"epoch"}:
                self._add(step, row)
                self.forwarding.send(step, row)
        steps, seconds = step - self.shown[0], now - self.shown[1]
        if show or seconds >= SECONDS_BETWEEN_LINES:
            fresh = {name: value for name, value in self.latest.items() if show or not name.startswith("val")}
            log.info("%s", progress.line(step, end, fresh, steps / seconds if steps and seconds else None))
            self.shown = step, now
        if show or not self.reported or now - self.reported[-1][1] >= _SECONDS_BETWEEN_REPORTS:
            self._report(step, end, now)

    def _add(self, step: int, row: dict[str, float]) -> None:
        if self.failure:
            raise self.failure
        self.latest.update(row)
        self.writer.submit(self._write, step, row)

    def _write(self, step: int, row: dict[str, float]) -> None:
        try:
            if self.table is not None and self.failure is None:
                self.table.add(step, row)
        except Exception as error:
            self.failure = error

    def _report(self, step: int, end: int | None, now: float) -> None:
        """To the launcher, which draws the bar and writes what `stagewise status` reads."""
        self.reported = [*self.reported[-120:], (step, now)]
        steps, seconds = step - self.reported[0][0], now - self.reported[0][1]
        if progress.VARIABLE in os.environ:
            speed = steps / seconds if steps and seconds else None
            report = {"first_step": self.first_step, "step": step, "end": end, "speed": speed, "metrics": self.latest}
            sys.stderr.write(f"{progress.MARK}{json.dumps(report)}\n")

    def sync(self, step: int) -> Future[list[bytes]]:
        """Gives the packed tables of all stages so far, once this one's is on disk."""
        if self.forwarding:
            self.forwarding.flush()

        def pack() -> list[bytes]:
            assert self.table is not None
            assert self.forwarding is not None
            if self.failure:
                raise self.failure
            self.table.sync()
            self.forwarding.note_sent(step)
            return [*self.earlier, zlib.compress(self.table.path.read_bytes(), 1)]

        return self.writer.submit(pack)
