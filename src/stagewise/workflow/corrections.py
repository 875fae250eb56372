"""Tells of stored results that can be seen to rest on a fault which a later release has corrected.

Nothing trains again unasked, so a run names each such result, and the command that computes it again.
"""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.config.schema.value_types import EVALUATED
from stagewise.config.tree import TARGET
from stagewise.plan.fingerprints import digest, optimizer_specs
from stagewise.plan.stages import Plan, Stage
from stagewise.store import migrations
from stagewise.store.folders import StageFolder, Store
from stagewise.store.metrics_table import read_rows
from stagewise.store.outputs import output_record
from stagewise.weights.formats.detection import open_checkpoint
from stagewise.weights.formats.stored_tensors import UnreadableCheckpoint

log = logging.getLogger(__name__)

_RULES = {"validation": "validate", "test": "test"}


def warn_of_corrected_faults(store: Store, plan: Plan) -> None:
    for stage in {stage.fingerprint: stage for stage in plan.stages}.values():
        if _exports_unmerged_adapter(store.folder(stage.fingerprint)):
            log.warning(
                'huggingface/ of stage "%s" opens with random weights, as the release that wrote it did not merge the '
                "adapter. Add a stage with steps: 0 after it, whose huggingface/ is right.",
                stage.key,
            )
    old_stages = [stage for stage in plan.stages if _is_of_first_release(store.folder(stage.fingerprint))]
    for stage in {stage.fingerprint: stage for stage in old_stages}.values():
        folder = store.folder(stage.fingerprint)
        if faults := list(_training_faults(folder, stage, old_stages)):
            _warn(f'Stage "{stage.key}"', faults, [f"train_{stage.name}"])
            continue
        files = {split: folder.evaluation(stage, split) for split in EVALUATED}
        splits = [split for split, file in files.items() if file.exists() and _is_old_evaluation(file)]
        if splits and (faults := list(_evaluation_faults(folder, stage, has_old_validation="validation" in splits))):
            rules = [f"{_RULES[split]}_{stage.name}" for split in splits]
            _warn(f'The {" and ".join(splits)} of stage "{stage.key}"', faults, rules)


def _exports_unmerged_adapter(folder: StageFolder) -> bool:
    weights = folder.hugging_face / folder.model.name
    if not weights.exists() or folder.conversion_stamp.exists():
        return False
    with suppress(UnreadableCheckpoint):
        return any(".base_layer." in key for key in open_checkpoint(weights).content)
    return False


def _is_of_first_release(folder: StageFolder) -> bool:
    record = folder.record()
    return record.attempts > 0 and record.revision == 0


def _is_old_evaluation(file: Path) -> bool:
    return output_record(file) is None and not migrations.has_revision_mark(file)


def _warn(subject: str, faults: list[str], rules: list[str]) -> None:
    log.warning(
        "%s may be wrong, by a fault of the release that computed it: %s. To compute it again: snakemake --forcerun %s",
        *(subject, "; ".join(faults), " ".join(rules)),
    )


def _training_faults(folder: StageFolder, stage: Stage, old_stages: list[Stage]) -> Iterator[str]:
    settings, record = stage.settings, folder.record()
    if _was_divided(folder):
        if _has_uneven_loss(folder, stage):
            yield "its micro-batches counted equally, whatever number of items each one's loss held"
        if any(scope["optimizer"][TARGET].endswith(".LBFGS") for scope in optimizer_specs(settings).values()):
            yield "LBFGS saw only a part of each batch"
    if record.state == "done" and any(
        spec[TARGET].endswith(".StochasticWeightAveraging") for spec in settings.callbacks
    ):
        yield "its result is the last weights, not their average"
    if stage.conditions.get("schedule", digest([])) != digest([]):
        yield "a schedule that reads its length went on from the stage before"
    if record.state == "done" and settings.select == "best" and record.best and record.best["step"] != record.step:
        yield f"its result is step {record.step}, not the best, step {record.best['step']}"
    if _loaded_quantized_weights(folder):
        yield "it took quantized weights without their scales"
    if stage.fits_blocks and any(_shares_fit(folder, stage, other) for other in old_stages):
        yield "its blocks were fitted once for several seeds, whose training rows may differ"


def _evaluation_faults(folder: StageFolder, stage: Stage, *, has_old_validation: bool) -> Iterator[str]:
    if _has_uneven_loss(folder, stage):
        yield "its batches counted by their samples, not by the items of the loss"
    elif has_old_validation and (difference := _difference_from_training(folder, stage)):
        yield f"the model was not rebuilt as it was trained, as {difference}"


def _was_divided(folder: StageFolder) -> bool:
    """Whether the stage's last attempt divided its batches among processes or micro-batches."""
    settings = folder.read_config()
    if settings is None:
        return False
    loader = settings.loader
    return settings.resources.world_size > 1 or loader.micro_batch_size not in (None, loader.batch_size)


def _has_uneven_loss(folder: StageFolder, stage: Stage) -> bool:
    settings = stage.settings
    specs = [term.loss for term in settings.losses.values()] + ([settings.loss] if settings.loss else [])
    if not specs:
        return bool(optimizer_specs(settings)) and folder.hugging_face.exists()
    return any(
        spec.get("reduction") == "sum" or spec.get("ignore_index") is not None or spec.get("weight") is not None
        for spec in specs
    )


def _loaded_quantized_weights(folder: StageFolder) -> bool:
    loads = json.loads(folder.load_reports.read_bytes())["loads"] if folder.load_reports.exists() else []
    return any(
        cast.startswith(("int8 to", "float8")) and "float8" not in cast.partition(" to ")[2]
        for load in loads
        if any("scale" in name or "SCB" in name for name in (*load["unexpected"], *load["ignored"]))
        for cast in load["cast"].values()
    )


def _shares_fit(folder: StageFolder, stage: Stage, other: Stage) -> bool:
    """Whether the two stages have the same fitted blocks, although their seeds may give them other rows."""
    has_fixed_rows = (stage.settings.split("training") or {}).get(TARGET) == "stagewise.Table"
    if has_fixed_rows or not other.fits_blocks or other.settings.seed == stage.settings.seed:
        return False
    first, second = folder.blocks, folder.store.folder(other.fingerprint).blocks
    return first.exists() and second.exists() and first.read_bytes() == second.read_bytes()


def _difference_from_training(folder: StageFolder, stage: Stage) -> str | None:
    """How validation.json differs from a whole validation that training made at the same step."""
    if stage.settings.validation.limit_batches or stage.settings.debug or not folder.metrics.exists():
        return None
    stored: dict[str, Any] = json.loads(folder.evaluation(stage, "validation").read_bytes())
    header, _, body = folder.metrics.read_bytes().partition(b"\n")
    start = (b"\n" + body).rfind(f"\n{stored['step']},".encode())
    row = next(read_rows(header + b"\n" + body[start:]), {}) if start >= 0 else {}
    for name, value in stored["metrics"].items():
        # The shared module logs its training loss as `loss`; a user's module logs one name in both places.
        logged = row.get(f"val_{name}" if optimizer_specs(stage.settings) else name)
        if logged and value is not None and not math.isclose(float(logged), value, rel_tol=0.05, abs_tol=1e-3):
            return f"{name} is {value:.4g} there and was {float(logged):.4g} in training"
    return None
