"""Records the code, data, packages and hardware of each range of a stage's steps.

A step such as `base@4000` is a state that its stage passed through, so it has that stage's code and data.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError, some_of
from stagewise.plan.job_scopes import training_scope
from stagewise.plan.stages import Stage
from stagewise.provenance.made_from import Division, Span
from stagewise.provenance.packages import imported_packages
from stagewise.store.folders import StageFolder
from stagewise.store.metrics_table import read_rows, stored_table
from stagewise.store.recording import span_so_far, start_recorder
from stagewise.store.source_archives import read_own_archive
from stagewise.store.validity import CurrentInputs

log = logging.getLogger(__name__)

_HARDWARE = ("device", "gpu", "processes", "threads")
_ROUNDING = 0.05  # relative tolerance for the first logged loss, on different hardware or packages


def hardware_in(conditions: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hardware entries of a checkpoint's conditions."""
    return {name: conditions[name] for name in _HARDWARE if name in conditions}


class SpanRecorder:
    """Records the provenance on rank 0. Create it before the user's code runs."""

    def __init__(self, folder: StageFolder, stage: Stage) -> None:
        self.folder = folder
        self.stage = stage
        self.recorder = start_recorder(folder.store, stage, folder.checkpoint, training_scope(stage))
        self.earlier: list[Span] = []
        self.first_step = 0
        self.edits: list[str] = []  # since the last of those spans

    def begin(self, step: int, *, is_resume: bool, validates: bool, is_steered: bool) -> None:
        """Start recording, once the model and the data are set up."""
        folder, stage = self.folder, self.stage
        self.recorder.scope = training_scope(stage, validates=validates, is_steered=is_steered)
        self.recorder.counts_validation = is_steered or stage.settings.selects
        if is_resume:  # an earlier attempt may have written the caches
            self.recorder.edited_before = 0
        self.first_step = step
        self.earlier = folder.made_from.spans_until(step) if is_resume else []
        if self.earlier:
            context = dataclasses.replace(stage.comparison, untracked=self.recorder.untracked)
            self.edits = CurrentInputs.of_job(folder.store, stage).edits(self.earlier[-1], context)
            # This attempt may import or read less than the previous one did.
            self.recorder.take_over(self.earlier[-1])
        if self.edits:
            log.info("The stage was kept, and continues despite these edits: %s.", some_of(self.edits))
        span_so_far(self.recorder, stage, is_last=False)  # while files and packages are as they were read

    def save(self, entry: Mapping[str, Any], *, is_last: bool) -> None:
        """Update stage.json before each checkpoint. Until the first one, this attempt's code is not recorded."""
        if entry["depends_on_validation"]:
            self.folder.depend_on({"validation": self.stage.conditions["validation"]})
            self.recorder.scope = training_scope(self.stage, validates=True, is_steered=True)
            self.recorder.counts_validation = True
        hardware, division = hardware_in(entry["conditions"]), entry["division"] and Division(**entry["division"])
        span = span_so_far(self.recorder, self.stage, is_last=is_last)
        span = span.model_copy(
            update={"from_step": self.first_step, "kept": self.edits, "hardware": hardware, "division": division}
        )
        spans = [*self.earlier, span]
        if self.earlier and not self.edits:
            last = self.earlier[-1]
            if span.differences_from(last):
                spans[-1] = span
            else:
                packages = {**last.packages, **span.packages}
                start = {"from_step": last.from_step, "kept": last.kept, "commit": last.commit, "packages": packages}
                spans[-2:] = [span.model_copy(update=start)]
        if spans != self.folder.made_from.spans:
            self.folder.note(spans=spans)


def spans_of_whole_stage(folder: StageFolder, stage: Stage) -> list[Span]:
    """For a step like `base@4000`, return base's spans up to it. Empty for other stages, or if base is not that far."""
    if stage.whole_stage is None or stage.stops_at is None:
        return []
    record = folder.store.folder(stage.whole_stage).record()
    has_passed = record.state == "done" or (record.step or -1) >= stage.stops_at
    return record.made_from.spans_until(stage.stops_at) if has_passed else []


def with_code_of_whole_stage(folder: StageFolder, stage: Stage) -> Stage:
    """Return the stage. A step like `base@4000` gets base's source snapshot if the code has been edited since."""
    spans, store = spans_of_whole_stage(folder, stage), folder.store
    is_edited = spans and CurrentInputs.of_job(store, stage).code_edits(spans[-1].code)
    if is_edited and read_own_archive(store, spans[-1].code.archive):
        return stage.model_copy(update={"snapshot": spans[-1].code.archive})
    return stage


def _refuse_retraining_after_edits(folder: StageFolder, stage: Stage, first_step: int) -> None:
    """Raise if edits prevent the steps from `first_step` on from being retrained exactly as before."""
    spans = spans_of_whole_stage(folder, stage)
    reached = folder.store.folder(str(stage.whole_stage)).record().reached or math.inf
    if first_step >= min(stage.stops_at or 0, reached):
        return
    edits = [edit for span in spans if span.from_step > first_step for edit in span.kept]
    if edits := edits or CurrentInputs.of_job(folder.store, stage).edits(spans[-1], stage.comparison):
        raise StagewiseError(
            f"{stage.where('stops_at')} needs {stage.name}, whose checkpoint is gone. The steps from {first_step} on "
            f"cannot be trained as they were: {some_of(edits)}. {_remedy(stage)}"
        )


def _refuse_different_losses(folder: StageFolder, stage: Stage, first_step: int, span: Span) -> None:
    """Raise if the retrained steps' losses differ from those that the stage logged. `span` describes this attempt."""
    spans = spans_of_whole_stage(folder, stage)
    whole = folder.store.folder(str(stage.whole_stage))
    logged, found = (_losses(one.metrics) for one in (whole, folder))
    repeats_bits = not any(one.made_from.nondeterministic for one in (whole, folder))
    is_exact = repeats_bits and all(earlier.hardware and not span.differences_from(earlier) for earlier in spans)
    compared = [key for key in found if key in logged and (is_exact or key[0] > first_step)]
    for step, name in compared if is_exact else compared[:1]:
        before, now = logged[step, name], found[step, name]
        tolerance = 1e-4 if is_exact else _ROUNDING
        if math.isfinite(before) and not math.isclose(before, now, rel_tol=tolerance, abs_tol=tolerance / 100):
            raise StagewiseError(
                f"{stage.name} was trained again, as its checkpoint is gone, but diverged: at step {step}, "
                f"{name} is {now:.6g} and was {before:.6g}. The stage's code depends on something that has changed "
                f"unnoticed, or its random numbers have no seed. {_remedy(stage)}"
            )


def _losses(metrics: Path) -> dict[tuple[int, str], float]:
    """Return the logged training losses, by step and column."""
    return {
        (int(row["step"]), name): float(value)
        for row in read_rows(stored_table(metrics))
        for name, value in row.items()
        if "loss" in name and not name.startswith("val") and value
    }


def _remedy(stage: Stage) -> str:
    name = stage.name.rpartition("@")[0]
    return f"Undo that, name a step that has a checkpoint, or train the stage again: snakemake --forcerun train_{name}"


class StepRecorder:
    """Replaces `SpanRecorder` for a step like `base@4000` that base has already passed."""

    def __init__(self, folder: StageFolder, stage: Stage, first_step: int) -> None:
        _refuse_retraining_after_edits(folder, stage, first_step)
        self.folder = folder
        self.stage = stage
        self.first_step = first_step
        self.edits: list[str] = []

    def begin(self, step: int, *, is_resume: bool, validates: bool, is_steered: bool) -> None:
        self.folder.note(spans=spans_of_whole_stage(self.folder, self.stage))

    def save(self, entry: Mapping[str, Any], *, is_last: bool) -> None:
        if is_last:
            span = Span(packages=imported_packages(), hardware=hardware_in(entry["conditions"]))
            _refuse_different_losses(self.folder, self.stage, self.first_step, span)


def recorder_for(folder: StageFolder, stage: Stage, first_step: int) -> SpanRecorder | StepRecorder:
    """Call this before the user's code runs."""
    if spans_of_whole_stage(folder, stage):
        return StepRecorder(folder, stage, first_step)
    return SpanRecorder(folder, stage)
