"""The curves of the stages so far. Only a checkpoint that may be a stage's result holds them, for `continue`."""

import functools
import zlib

from stagewise.checkpoints.stage_entry import StageEntry
from stagewise.checkpoints.storage import load_entry
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.store.metrics_table import MetricsTable, hidden_copy
from stagewise.training.logs.metrics_logger import Curves
from stagewise.training.state.start_point import StartPoint


def _tables(entry: StageEntry | None) -> list[bytes]:
    return [table.numpy().tobytes() for table in entry.curves] if entry else []


def open_curves(folder: StageFolder, stage: Stage, start: StartPoint) -> Curves:
    """Set metrics.csv back to the step at which this attempt starts."""
    table = MetricsTable(folder.metrics)
    if not start.is_resume:  # after `continue`, no other folder holds the earlier rows
        taken_over = _tables(start.entry) if stage.settings.continues else []
        table.start_with([zlib.decompress(one) for one in taken_over], start.step)
    elif start.saved.curves and not hidden_copy(folder.metrics).exists():
        table.start_with([zlib.decompress(_tables(start.entry)[-1])], start.step)
    else:
        table = MetricsTable.open(folder.metrics, start.step)

    def earlier() -> list[bytes]:
        result = folder.store.folder(stage.parent).final_checkpoint() if stage.parent else None
        return _tables(load_entry(result)) if result else []

    return Curves(table, functools.cache(earlier))
