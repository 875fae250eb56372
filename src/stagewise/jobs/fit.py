"""Fits a stage's blocks on its training split."""

import logging
from typing import Any

import numpy as np

from stagewise.data.prepared import rows_of
from stagewise.data.splits import build_provider
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.rows import Rows, Samples
from stagewise.errors import ConfigError
from stagewise.plan.stages import Stage
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.weights.formats.weight_entries import raw_entry
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)


def fit_blocks(job: JobContext) -> None:
    refuse_changed_files(job.stage)
    text = _blocks_of_continued_checkpoint(job) or _fit(job.stage)
    atomic.write_text(job.output, text)


def _blocks_of_continued_checkpoint(job: JobContext) -> str | None:
    """Return the fitted blocks in the checkpoint of `continue`, if its `blocks` config matches the stage's."""
    settings = job.stage.settings
    if not settings.continues:
        return None
    entry = raw_entry(open_input(job.store, job.stage, settings.continues))
    if not entry.get("blocks") or entry["config"]["blocks"] != settings.plain()["blocks"]:
        return None
    log.info("Reusing the blocks that %s was trained with.", settings.continues)
    return str(entry["blocks"])


def _fit(stage: Stage) -> str:
    rows = rows_of(build_provider(stage.settings, "training"))
    blocks = Blocks.fit(stage.settings.blocks, rows)
    _check_same_rows(stage, rows)
    log.info("Fitted the blocks: %s.", ", ".join(f"{name} {size}" for name, size in blocks.sizes.items()))
    return blocks.text()


def _check_same_rows(stage: Stage, rows: Rows) -> None:
    """Check that an ensemble's members, which share this fit, train on the same rows."""
    for seed in stage.fit_shared_with:
        other = rows_of(build_provider(stage.settings.model_copy(update={"seed": seed}), "training"))
        if not np.array_equal(_row_identities(rows), _row_identities(other)):
            raise ConfigError(
                f"{stage.where('data')} has different training rows with seed {seed}, so an ensemble would be scored "
                "on rows that its members trained on. Split the data with `holdout`, or with a fixed-seed generator."
            )


def _row_identities(rows: Rows) -> Any:
    """Return what identifies each row. Samples are identified by their targets, as inputs may be augmented."""
    return rows.targets(rows.kinds).astype(str) if isinstance(rows, Samples) else rows.lines
