"""The logger behind metrics.csv and the progress lines."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from stagewise.store.folders import StageFolder
from stagewise.store.metrics_table import MetricsTable

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Curves(Logger):
    """Collects all that a step logs, its validation and its epoch's end included, into one row."""

    def __init__(
        self, folder: StageFolder, step: int, writes: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__()
        self.folder, self.clock = folder, clock
        self.table = MetricsTable(folder.metrics, step) if writes else None
        self.row: dict[str, float] = {}
        self.shown: tuple[int, float] | None = None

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

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if name != "step":
                self.row[name] = value if isinstance(value, int) else float(value)

    def end_step(self, step: int, end: int | None, show: bool) -> None:
        row, self.row = self.row, {}
        now = self.clock()
        self.shown = self.shown or (step, now)
        if self.table is None or not row.keys() - {"epoch"}:
            return
        self.table.add(step, row)
        steps, seconds = step - self.shown[0], now - self.shown[1]
        if show or seconds >= _SECONDS_BETWEEN_LINES:
            values = [f"{name} {value:.4g}" for name, value in row.items() if name != "epoch"][:8]
            speed = [f"{steps / seconds:.3g} steps/s"] if steps and seconds else []
            log.info("step %d%s  %s", step, f"/{end}" if end else "", "  ".join(values + speed))
            self.shown = step, now

    def sync(self) -> None:
        if self.table is not None:
            self.table.sync()
