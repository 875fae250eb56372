"""The trainer's logger, and the writer that sends its rows to metrics.csv and the user's loggers."""

import logging
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.loggers import Logger

from stagewise.store.folders import StageFolder
from stagewise.store.metrics_table import MetricsTable
from stagewise.training.lightning.internals import DiscardingExperiment
from stagewise.training.logs.progress_reports import ProgressReporter
from stagewise.training.logs.user_loggers import UserLoggers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Curves:
    """This stage's metrics.csv, and those of the stages before it."""

    table: MetricsTable
    earlier: Callable[[], list[bytes]]  # each compressed


class MetricsLogger(Logger):
    """Collects all that a step logs, its validation and its epoch's end included, into one row."""

    def __init__(self, folder: StageFolder) -> None:
        super().__init__()
        self.folder = folder
        self.row: dict[str, float] = {}
        self._experiment = DiscardingExperiment()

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
        return self._experiment

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, as config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if name != "step":
                self.row[name] = value if isinstance(value, int) else float(value)

    def take_row(self) -> dict[str, float]:
        """Return and clear everything that was logged since the last call."""
        row, self.row = self.row, {}
        return row


class MetricsWriter:
    """Writes the rows to metrics.csv and to the user's loggers. Only rank 0 has one."""

    def __init__(self, curves: Curves, loggers: UserLoggers, first_step: int) -> None:
        self.table = curves.table
        self.earlier = curves.earlier
        self.loggers = loggers
        self.progress = ProgressReporter(first_step)
        self.thread = ThreadPoolExecutor(1)  # so that no step waits for the disk
        self.failure: Exception | None = None  # of a write in that thread

    def begin(self, step: int) -> None:
        self.loggers.catch_up(step, self.earlier)

    def add_row(self, step: int, row: dict[str, float]) -> None:
        if not row.keys() - {"epoch"}:  # Lightning logs the epoch even if nothing else is logged
            return
        if self.failure:
            raise self.failure
        self.progress.latest.update(row)
        self.thread.submit(self._write, step, row)
        self.loggers.send(step, row)

    def _write(self, step: int, row: dict[str, float]) -> None:
        try:
            if self.failure is None:
                self.table.add(step, row)
        except Exception as error:
            self.failure = error

    def sync(self, step: int, *, with_curves: bool) -> Future[list[bytes]]:
        """Flush the table in the background. With `with_curves`, the future gives each stage's compressed table."""
        self.loggers.flush()
        return self.thread.submit(self._sync, step, with_curves)

    def _sync(self, step: int, with_curves: bool) -> list[bytes]:
        if self.failure:
            raise self.failure
        self.table.sync()
        self.loggers.note_sent(step)
        return [*self.earlier(), zlib.compress(self.table.copy.read_bytes(), 1)] if with_curves else []

    def close(self) -> None:
        self.thread.shutdown()
