"""Tells of stored results that can be seen to rest on a fault which a later release has corrected.

Nothing trains again unasked, so a run names each such result, and the command that computes it again.
"""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.plan.fingerprints import digest, optimizer_specs
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import StageFolder, revision_mark
from stagewise.store.links import EVALUATED, evaluation_file
from stagewise.store.metrics_table import read_rows

log = logging.getLogger(__name__)

_RULES = {"validation": "validate", "test": "test"}


def warn_of_corrected_faults(plan: Plan) -> None:
    old = [
        stage
        for stage in plan.stages
        if (record := StageFolder(stage.fingerprint).record()).attempts and not record.revision
    ]
    for stage in {stage.fingerprint: stage for stage in old}.values():
        if faults := list(_training_faults(stage, old)):
            _warn(f'Stage "{stage.key}"', faults, [f"train_{stage.name}"])
            continue
        files = {split: evaluation_file(stage, split) for split in EVALUATED}
        splits = [split for split, file in files.items() if file.exists() and not revision_mark(file).exists()]
        if splits and (faults := list(_evaluation_faults(stage, has_old_validation="validation" in splits))):
            rules = [f"{_RULES[split]}_{stage.name}" for split in splits]
            _warn(f'The {" and ".join(splits)} of stage "{stage.key}"', faults, rules)


def _warn(subject: str, faults: list[str], rules: list[str]) -> None:
    log.warning(
        "%s may be wrong, by a fault of the release that computed it: %s. To compute it again: snakemake --forcerun %s",
        *(subject, "; ".join(faults), " ".join(rules)),
    )


def _training_faults(stage: Stage, old_stages: list[Stage]) -> Iterator[str]:
    settings, folder = stage.settings, StageFolder(stage.fingerprint)
    record = folder.record()
    if _was_divided(folder):
        if _has_uneven_loss(stage):
            yield "its micro-batches counted equally, whatever number of items each one's loss held"
        if any(scope["optimizer"][TARGET].endswith(".LBFGS") for scope in optimizer_specs(settings).values()):
            yield "LBFGS saw only a part of each batch"
    if record.state == "done" and any(own[TARGET].endswith(".StochasticWeightAveraging") for own in settings.callbacks):
        yield "its result is the last weights, not their average"
    if stage.aspects.get("schedule", digest([])) != digest([]):
        yield "a schedule that reads its length went on from the stage before"
    if record.state == "done" and settings.select == "best" and record.best and record.best["step"] != record.step:
        yield f"its result is step {record.step}, not the best, step {record.best['step']}"
    if _loaded_quantized_weights(folder):
        yield "it took quantized weights without their scales"
    if stage.fits_blocks and any(_shares_fit(stage, other) for other in old_stages):
        yield "its blocks were fitted once for several seeds, whose training rows may differ"


def _evaluation_faults(stage: Stage, *, has_old_validation: bool) -> Iterator[str]:
    if _has_uneven_loss(stage):
        yield "its batches counted by their samples, not by the items of the loss"
    elif has_old_validation and (difference := _difference_from_training(stage)):
        yield f"the model was not rebuilt as it was trained, as {difference}"


def _was_divided(folder: StageFolder) -> bool:
    """Going by the config of its last attempt."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        stored = yaml.safe_load(folder.config.read_bytes())
        settings = Settings.model_validate({key: value for key, value in stored.items() if key != "stage"})
        loader = settings.loader
        return settings.resources.world_size > 1 or loader.micro_batch_size not in (None, loader.batch_size)
    return False


def _has_uneven_loss(stage: Stage) -> bool:
    settings = stage.settings
    specs = [term.loss for term in settings.losses.values()] + ([settings.loss] if settings.loss else [])
    if not specs:
        return bool(optimizer_specs(settings)) and StageFolder(stage.fingerprint).hugging_face.exists()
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


def _shares_fit(stage: Stage, other: Stage) -> bool:
    has_fixed_rows = (stage.settings.split("training") or {}).get(TARGET) == "stagewise.Table"
    if has_fixed_rows or not other.fits_blocks or other.settings.seed == stage.settings.seed:
        return False
    own, others = (StageFolder(side.fingerprint).blocks for side in (stage, other))
    return own.exists() and others.exists() and own.read_bytes() == others.read_bytes()


def _difference_from_training(stage: Stage) -> str | None:
    """Between validation.json and a validation of the whole split that training made at the same step."""
    folder = StageFolder(stage.fingerprint)
    if stage.settings.validation.limit_batches or stage.settings.debug or not folder.metrics.exists():
        return None
    stored: dict[str, Any] = json.loads(evaluation_file(stage, "validation").read_bytes())
    header, _, body = folder.metrics.read_bytes().partition(b"\n")
    start = (b"\n" + body).rfind(f"\n{stored['step']},".encode())
    row = next(read_rows(header + b"\n" + body[start:]), {}) if start >= 0 else {}
    for name, value in stored["metrics"].items():
        # The shared module logs its training loss as `loss`; a user's module logs one name in both places.
        logged = row.get(f"val_{name}" if optimizer_specs(stage.settings) else name)
        if logged and value is not None and not math.isclose(float(logged), value, rel_tol=0.05, abs_tol=1e-3):
            return f"{name} is {value:.4g} there and was {float(logged):.4g} in training"
    return None
