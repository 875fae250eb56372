"""A step such as `base@4000` is the state that its stage passed through, so it has that stage's code and data."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError, some_of
from stagewise.plan.stages import Stage
from stagewise.provenance.made_from import Span
from stagewise.provenance.packages import imported_packages
from stagewise.store.folders import StageFolder
from stagewise.store.metrics_table import read_rows, stored_table
from stagewise.store.source_archives import read_archive, sources_of
from stagewise.store.standing import Today
from stagewise.training.state.spans import SpanRecorder, hardware_in

_ROUNDING = 0.05  # in the first loss that is logged on other hardware or under other packages


def spans_of_whole_stage(folder: StageFolder, stage: Stage) -> list[Span]:
    """Those that lead to the step. Empty for a stage that is none, and if its stage has not come that far."""
    if stage.whole_stage is None or stage.stops_at is None:
        return []
    record = folder.store.folder(stage.whole_stage).record()
    has_passed = record.state == "done" or (record.step or -1) >= stage.stops_at
    return record.made_from.spans_until(stage.stops_at) if has_passed else []


def with_code_of_whole_stage(folder: StageFolder, stage: Stage) -> Stage:
    """The same stage. Its snapshot is the source of that time, if the code has been edited since."""
    spans, store = spans_of_whole_stage(folder, stage), folder.store
    is_edited = spans and Today(store, sources_of(store, stage)).code_edits(spans[-1].code)
    if is_edited and read_archive(store, spans[-1].code.archive):
        return stage.model_copy(update={"snapshot": spans[-1].code.archive})
    return stage


def _refuse_other_way(folder: StageFolder, stage: Stage, first_step: int) -> None:
    """Before steps are trained again from `first_step`."""
    spans = spans_of_whole_stage(folder, stage)
    reached = folder.store.folder(str(stage.whole_stage)).record().reached or math.inf
    if first_step >= min(stage.stops_at or 0, reached):
        return
    edits = [edit for span in spans if span.from_step > first_step for edit in span.kept]
    if edits := edits or Today(folder.store, sources_of(folder.store, stage)).edits(spans[-1], stage.comparison):
        raise StagewiseError(
            f"{stage.where('stops_at')} needs {stage.name}, whose checkpoint is gone. The steps from {first_step} on "
            f"cannot be trained as they were: {some_of(edits)}. {_remedy(stage)}"
        )


def _refuse_other_losses(folder: StageFolder, stage: Stage, first_step: int, span: Span) -> None:
    """Compare the steps that were trained again with what the stage has logged. `span` is this attempt's."""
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
                f"{stage.name} was trained again, as its checkpoint is gone, but took another way: at step {step}, "
                f"{name} is {now:.6g} and was {before:.6g}. The stage's code depends on something that has changed "
                f"unseen, or its random numbers have no seed. {_remedy(stage)}"
            )


def _losses(metrics: Path) -> dict[tuple[int, str], float]:
    """By step and column."""
    return {
        (int(row["step"]), name): float(value)
        for row in read_rows(stored_table(metrics))
        for name, value in row.items()
        if "loss" in name and not name.startswith("val") and value
    }


def _remedy(stage: Stage) -> str:
    name = stage.name.rpartition("@")[0]
    return f"Undo that, name a step that has a checkpoint, or train the stage anew: snakemake --forcerun train_{name}"


class StepRecorder:
    """For a step of a stage that has passed it. It has the methods of `SpanRecorder`."""

    def __init__(self, folder: StageFolder, stage: Stage, first_step: int) -> None:
        _refuse_other_way(folder, stage, first_step)
        self.folder = folder
        self.stage = stage
        self.first_step = first_step
        self.edits: list[str] = []

    def begin(self, step: int, *, is_resume: bool, validates: bool, is_steered: bool) -> None:
        self.folder.note(spans=spans_of_whole_stage(self.folder, self.stage))

    def save(self, entry: Mapping[str, Any], *, is_last: bool) -> None:
        if is_last:
            span = Span(packages=imported_packages(), hardware=hardware_in(entry["conditions"]))
            _refuse_other_losses(self.folder, self.stage, self.first_step, span)


def recorder_for(folder: StageFolder, stage: Stage, first_step: int) -> SpanRecorder | StepRecorder:
    """Call this before the user's code runs."""
    if spans_of_whole_stage(folder, stage):
        return StepRecorder(folder, stage, first_step)
    return SpanRecorder(folder, stage)
