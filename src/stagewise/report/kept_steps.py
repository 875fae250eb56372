"""Says how many steps a stage keeps after an edit, and how to keep all of them."""

import math
from typing import Any

from stagewise.checkpoints.retention import saved_steps
from stagewise.config.ramps import BATCH_SIZE, Ramp, kind_of
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.plan.rollbacks import skipped_steps
from stagewise.plan.shared_steps import has_same_length, ramp_differences, shared_until
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.store.records import Record, has_same_lineage


def kept_steps_text(stage: Stage, earlier: StageFolder, changed_keys: list[str]) -> str | None:
    """Return a sentence that follows the stage's name. `earlier` is its folder from before the edit."""
    record, before = earlier.record(), earlier.read_config()
    step = record.step or 0
    has_same_start = record.made_from.results.keys() == set(stage.built_on)
    if step <= record.start or before is None or not has_same_start or not changed_keys:
        return None
    if record.state == "done" and (record.length_was_read or not has_same_lineage(record, stage)):
        return None  # the edit is meant for the whole stage
    if not has_same_lineage(record, stage):
        return f"would start over, without its steps up to {step:,}. {_remedy(stage, record, before, changed_keys)}"
    if record.length_was_read and not has_same_length(before.plain(), stage.settings):
        return (
            "would lose the steps in which its schedule, or other code that reads its length, now differs. "
            + _remedy(stage, record, before, changed_keys)
        )
    differences = ramp_differences(record.ramps, record.held, stage.settings, record.start)
    skips = skipped_steps(before.skip).items() ^ skipped_steps(stage.settings.skip).items()
    end = stage.settings.until_step or (record.start + (stage.settings.steps or math.inf))
    shared = min(shared_until(differences), end, *(at for at, _ in skips))
    kept = max((saved for saved in saved_steps(earlier.checkpoints) if saved <= shared), default=None)
    text = f"keeps its steps up to {kept:,}" if kept else "would start over"
    if shared_until(differences) >= step or record.state == "done":
        return f"{text}." if kept or record.state != "done" else None
    key = min(differences, key=differences.__getitem__)
    text += f", as {key} differs from step {differences[key]:,} on. "
    if key not in record.ramps and key not in record.held and not _is_number(before.value_at(key), key):
        return text + _remedy(stage, record, before, [])
    points = record.ramps.get(key) or {0: record.held.get(key, before.value_at(key))}
    return text + f"To keep all {step:,}, begin its ramp with {_same_until(key, points, step)}, and add later points."


def _is_number(value: Any, key: str) -> bool:
    """Whether the config's value is known to be what a setting without a ramp holds."""
    return type(value) in (int, float) and kind_of(key) not in (None, "model attribute", "data attribute")


def _same_until(key: str, points: dict[int, Any], step: int) -> str:
    """The points of a ramp that has the same values up to `step`. A value that has no short form ends it later."""
    ramp, kept = Ramp(key, points), {at: value for at, value in points.items() if at < step}
    later = [at for at in points if at > step]
    for at in range(step, min([step + 100_000, *later])) if key != BATCH_SIZE else [step]:
        value = ramp.at(at)
        kept[at] = int(value) if value.is_integer() and (ramp.is_whole or key == BATCH_SIZE) else value
        if Ramp(key, kept).first_difference(ramp, 0) > at:
            break
        del kept[at]
    else:
        kept[later[0]] = points[later[0]]
    return "{" + ", ".join(f"{at}: {value}" for at, value in kept.items()) + "}"


def _is_refused_rate(settings: Settings, key: str) -> bool:
    """Whether a ramp of this learning rate alone would be refused."""
    if not key.endswith("optimizer.lr"):
        return False
    scheduler = settings.value_at(f"{key.removesuffix('optimizer.lr')}scheduler.{TARGET}") or ""
    groups = settings.value_at(f"{key.removesuffix('lr')}groups") or ()
    return scheduler.endswith(("OneCycleLR", "CyclicLR")) or any("lr" in group for group in groups)


def _remedy(stage: Stage, record: Record, before: Settings, changed_keys: list[str]) -> str:
    step, settings = record.step or 0, stage.settings
    can_ramp = all(
        key not in settings.ramps and type(settings.value_at(key)) in (int, float) for key in changed_keys
    ) and all(key in record.held or _is_number(before.value_at(key), key) for key in changed_keys)
    if changed_keys and can_ramp and not any(_is_refused_rate(settings, key) for key in changed_keys):
        ramps = [
            f"{key}: {{{step}: {before.value_at(key)}, {step + 1}: {settings.value_at(key)}}}" for key in changed_keys
        ]
        return f"To keep them, undo the edit, and give this stage ramps: {{{', '.join(ramps)}}}"
    if record.length_was_read or before.selects or stage.length_readers or before.tokens:
        return (
            f'To keep them, undo the edit, and put it into a new stage with parent: "{stage.name}@{step}". '
            "To train only that one, name its rule in the command."
        )
    return (
        f"To keep them, undo the edit, end this stage with until_step: {step}, and put the edit into a stage after it."
    )
