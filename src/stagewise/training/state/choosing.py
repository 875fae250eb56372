"""Chooses the checkpoint that an attempt starts from. Only the first process does."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from stagewise.checkpoints import checksums, retention
from stagewise.checkpoints.storage import load_entry
from stagewise.errors import StagewiseError
from stagewise.plan.rollbacks import Rollback
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.training.state.adoption import adopt_checkpoint, lacks_best, refuse_step_beyond
from stagewise.training.state.histories import rollbacks_through, take_history_of_whole_stage
from stagewise.weights.formats.envelopes import raw_entry
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)

_STEPS_WORTH_ASKING_FOR = 1000


@dataclass(frozen=True)
class Choice:
    """The checkpoint to start from, whether this stage wrote it, and the stage's rollbacks so far."""

    path: Path | None  # of a verified checkpoint
    is_own: bool = False
    rollbacks: list[Rollback] = field(default_factory=list)


def choose(folder: StageFolder, stage: Stage) -> Choice:
    if stage.whole_stage:
        refuse_step_beyond(stage, folder.store.folder(stage.whole_stage).record().reached)
        if stage.settings.recovery:
            take_history_of_whole_stage(folder, stage)
    known = folder.record().rollbacks
    own, abandoned = _newest_own(folder, stage, known)
    if own is None:
        own = adopt_checkpoint(folder, stage, known)
    if own is None and abandoned and known:
        _refuse_long_way_back(folder, stage, known[-1], abandoned[-1])
    for path in abandoned:
        if own is None or path != own[0]:
            atomic.remove(path)
    if own:
        return Choice(own[0], is_own=True, rollbacks=own[1])
    return Choice(_checkpoint_of_another(folder, stage), rollbacks=known)


def _newest_own(
    folder: StageFolder, stage: Stage, known: list[Rollback]
) -> tuple[tuple[Path, list[Rollback]] | None, list[Path]]:
    """The newest that lies on the stage's way, with its rollbacks; and those after it, the newest first."""
    abandoned: list[Path] = []
    while path := retention.newest(folder.checkpoints, without=abandoned):
        if stage.settings.recovery is None:
            return (path, []), []
        entry = load_entry(path)
        rollbacks = rollbacks_through(entry, checksums.read_seal(path).step, stage, known)
        if rollbacks is not None and not (abandoned and lacks_best(folder, stage, entry)):
            return (path, rollbacks), abandoned
        abandoned.append(path)
    return None, abandoned


def _refuse_long_way_back(folder: StageFolder, stage: Stage, rollback: Rollback, earliest: Path) -> None:
    """Checkpoints from before `recovery` was added were not kept for it, and may be all that is left of weeks."""
    assert stage.settings.recovery
    entry, step = load_entry(earliest), checksums.read_seal(earliest).step
    kept_for = entry.config.get("recovery", {}).get("back_steps", 0)
    if kept_for < stage.settings.recovery.back_steps and rollback.at - entry.start > _STEPS_WORTH_ASKING_FOR:
        raise StagewiseError(
            f"The stage is to go back to step {rollback.at}, as {rollback.cause}. But its earliest checkpoint is of "
            f"step {step}. Lower {stage.where('recovery', 'back_steps')} to {max(0, rollback.step - 1 - step)}; "
            f"or, to train it from its start, remove {folder.checkpoints}."
        )


def _checkpoint_of_another(folder: StageFolder, stage: Stage) -> Path | None:
    """That of `continue` if a stage wrote it, or the parent's."""
    if stage.settings.continues:
        continued = open_input(folder.store, stage, stage.settings.continues)
        if raw_entry(continued):
            checksums.verify(continued.path)
            return continued.path
    return checksums.verified_result(folder.store.folder(stage.parent)) if stage.parent else None
