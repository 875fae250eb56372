"""Finds the checkpoints whose skips and rollbacks match a stage's, and records those rollbacks."""

from collections.abc import Mapping, Sequence
from typing import Any

from stagewise.checkpoints.stage_entry import StageEntry
from stagewise.config.schema.sections import Skip
from stagewise.plan.results import WHOLE_LENGTH
from stagewise.plan.rollbacks import BACK_STEPS, RECOVERY, Rollback, RollbackHistory, skipped_steps
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder


def saved_history(rollbacks: Sequence[Mapping[str, Any]], losses: Mapping[str, Any]) -> RollbackHistory:
    """Build the history from the `rollbacks` and `losses` fields of a checkpoint's entry."""
    return RollbackHistory.model_validate({"rollbacks": rollbacks, "highest": losses.get("highest", 0)})


def rollbacks_through(entry: StageEntry, step: int, stage: Stage, known: list[Rollback]) -> list[Rollback] | None:
    """Return the stage's rollbacks if it reaches this checkpoint's state, and None if it does not.

    These are the `known` rollbacks, and any later ones of the checkpoint that the stage would also make.
    """
    history, recovery = saved_history(entry.rollbacks, entry.losses), stage.settings.recovery
    if not RollbackHistory(highest=history.highest).follows_from(recovery):
        return None
    choices = [known]
    further = history.rollbacks[len(known) :]
    is_past_them = all(rollback.step <= step for rollback in further)  # or else the stage may end before their cause
    if history.rollbacks[: len(known)] == known and is_past_them and history.follows_from(recovery):
        choices.insert(0, history.rollbacks)
    return next((one for one in choices if skipped_steps([*stage.settings.skip, *one], step) == entry.skipped), None)


def record_history(folder: StageFolder, history: RollbackHistory) -> None:
    """Record the rollbacks in stage.json. Call this before writing a checkpoint that depends on them."""
    folder.depend_on({RECOVERY: history.model_dump_json()})
    if folder.record().rollbacks != history.rollbacks:
        skipped = [Skip(at=rollback.at, steps=rollback.steps) for rollback in history.rollbacks]
        folder.update(rollbacks=history.rollbacks, skipped=skipped)


def take_history_of_whole_stage(folder: StageFolder, stage: Stage) -> None:
    """Copy base's rollbacks to a step like `base@4000`, as rollbacks from later steps can affect it too."""
    assert stage.whole_stage
    assert stage.stops_at is not None
    assert stage.settings.recovery
    whole = folder.store.folder(stage.whole_stage).record()
    if RECOVERY in whole.made_from.conditions:
        record_history(folder, RollbackHistory.model_validate_json(whole.made_from.conditions[RECOVERY]))
    if whole.state != "done":
        folder.depend_on({BACK_STEPS: stage.conditions[BACK_STEPS]})
    could_go_back_before_it = stage.stops_at + stage.settings.recovery.back_steps > (whole.reached or 0)
    if could_go_back_before_it or any(rollback.at < stage.stops_at for rollback in whole.rollbacks):
        folder.depend_on({WHOLE_LENGTH: stage.whole_stage})
