"""Fits a stage's blocks once, and finds them again."""

import logging

from stagewise.checkpoints.envelopes import own_section
from stagewise.checkpoints.inputs import open_input
from stagewise.data.blocks import Blocks
from stagewise.data.prepared import rows_of
from stagewise.data.splits import build_holder
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder, fitted_file

log = logging.getLogger(__name__)


def fit_stage(stage: Stage) -> None:
    assert stage.blocks is not None
    continued = stage.settings.continues and own_section(open_input(stage, stage.settings.continues))
    if continued and continued.get("blocks") and continued["config"]["blocks"] == stage.settings.plain()["blocks"]:
        log.info("The blocks are those that %s was trained with.", stage.settings.continues)
        text = continued["blocks"]
    else:
        blocks = Blocks.fit(stage.settings.blocks, rows_of(build_holder(stage.settings, "training")))
        log.info("Fitted the blocks: %s.", ", ".join(f"{name} {size}" for name, size in blocks.sizes.items()))
        text = blocks.text()
    atomic.write_text(fitted_file(stage.blocks), text)


def blocks_of(stage: Stage) -> Blocks | None:
    return Blocks.load(StageFolder(stage.fingerprint).blocks) if stage.blocks else None
