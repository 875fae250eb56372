"""Fits a stage's blocks once, and finds them again."""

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
from stagewise.store.folders import REVISION, StageFolder, fitted_file, revision_mark
from stagewise.weights.formats.envelopes import raw_entry
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)


def fit_stage(stage: Stage) -> None:
    assert stage.blocks is not None
    refuse_changed_files(stage)
    continued = stage.settings.continues and raw_entry(open_input(stage, stage.settings.continues))
    if continued and continued.get("blocks") and continued["config"]["blocks"] == stage.settings.plain()["blocks"]:
        log.info("The blocks are those that %s was trained with.", stage.settings.continues)
        text = continued["blocks"]
    else:
        rows = rows_of(build_provider(stage.settings, "training"))
        blocks = Blocks.fit(stage.settings.blocks, rows)
        _refuse_other_rows(stage, rows)
        log.info("Fitted the blocks: %s.", ", ".join(f"{name} {size}" for name, size in blocks.sizes.items()))
        text = blocks.text()
    atomic.write_text(revision_mark(fitted_file(stage.blocks)), str(REVISION))
    atomic.write_text(fitted_file(stage.blocks), text)


def _refuse_other_rows(stage: Stage, rows: Rows) -> None:
    """An ensemble's members share this fit. Their rows are told by the targets, as inputs may be augmented."""
    for seed in stage.fit_shared_with:
        other = rows_of(build_provider(stage.settings.model_copy(update={"seed": seed}), "training"))
        if not np.array_equal(_row_identities(rows), _row_identities(other)):
            raise ConfigError(
                f"{stage.where('data')} has other training rows with seed {seed}, so an ensemble would be scored on "
                "rows that its members trained on. Divide the data with `holdout`, or with a generator of its own."
            )


def _row_identities(rows: Rows) -> Any:
    return rows.targets(rows.kinds).astype(str) if isinstance(rows, Samples) else rows.lines


def blocks_of(stage: Stage) -> Blocks | None:
    return Blocks.load(StageFolder(stage.fingerprint).blocks) if stage.blocks else None
