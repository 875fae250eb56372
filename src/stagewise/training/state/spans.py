"""Records with which code, data, packages and hardware each stretch of a stage's steps was trained."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from stagewise.errors import some_of
from stagewise.plan.job_scopes import training_scope
from stagewise.plan.stages import Stage
from stagewise.provenance.made_from import Division, Span
from stagewise.store.folders import StageFolder
from stagewise.store.recording import span_so_far, start_recorder
from stagewise.store.source_archives import sources_of
from stagewise.store.standing import Today

log = logging.getLogger(__name__)

_HARDWARE = ("device", "gpu", "processes", "threads")


def hardware_in(conditions: Mapping[str, Any]) -> dict[str, Any]:
    """From those of a checkpoint."""
    return {name: conditions[name] for name in _HARDWARE if name in conditions}


class SpanRecorder:
    """In the first process. Create it before the user's code runs."""

    def __init__(self, folder: StageFolder, stage: Stage) -> None:
        self.folder = folder
        self.stage = stage
        self.recorder = start_recorder(folder.store, stage, folder.checkpoint, training_scope(stage))
        self.earlier: list[Span] = []
        self.first_step = 0
        self.edits: list[str] = []  # since the last of those spans

    def begin(self, step: int, *, is_resume: bool, validates: bool, is_steered: bool) -> None:
        """Once the model and the data are set up."""
        folder, stage = self.folder, self.stage
        self.recorder.scope = training_scope(stage, validates=validates, is_steered=is_steered)
        self.recorder.counts_validation = is_steered or stage.settings.selects
        self.recorder.follows_edit &= not is_resume  # an earlier attempt may have written those files
        self.first_step = step
        self.earlier = folder.made_from.spans_until(step) if is_resume else []
        if self.earlier:
            context = dataclasses.replace(stage.comparison, untracked=self.recorder.untracked)
            self.edits = Today(folder.store, sources_of(folder.store, stage)).edits(self.earlier[-1], context)
            # This attempt need not import or read all that the one before did.
            self.recorder.take_over(self.earlier[-1])
        if self.edits:
            log.info("The stage was kept, and goes on over these edits: %s.", some_of(self.edits))
        span_so_far(self.recorder, stage, is_last=False)  # while files and packages are as they were read

    def save(self, entry: Mapping[str, Any], *, is_last: bool) -> None:
        """Before a checkpoint is written. Until the first, the stage holds nothing of this attempt's code."""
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
