"""Writes a stage's checkpoints, in the background, and keeps its record current."""

import dataclasses
import logging
import math
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from stagewise.checkpoints import sealed, series
from stagewise.checkpoints.envelopes import SECTION
from stagewise.checkpoints.snapshots import Snapshots
from stagewise.checkpoints.weights import weights_digest
from stagewise.plan.stages import Stage
from stagewise.store import provenance
from stagewise.store.folders import StageFolder
from stagewise.training.cadence import is_milestone
from stagewise.training.finite import check_weights
from stagewise.training.monitors import Validated

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Save:
    """What goes with a checkpoint."""

    curves: Future[list[bytes]]  # done once metrics.csv is safe up to the step
    trainable: Collection[str]
    keep: Collection[int]  # the steps of the best checkpoints
    best: Validated | None


class Saver:
    """For the first process only."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.folder = StageFolder(stage.fingerprint)
        self.snapshots = Snapshots()
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        self.longest_write = 0.0

    def begin(self, step: int, aspects: list[str], resumed: bool) -> None:
        earlier = self.folder.record().modules if resumed else {}
        if changed := provenance.changed_modules(earlier):
            log.warning("%s changed since this stage began; it goes on with the new code.", ", ".join(changed))
        self.folder.update(
            step=step,
            relied_on={aspect: self.stage.aspects[aspect] for aspect in aspects},
            modules={**provenance.user_modules(), **earlier},
            commit=provenance.commit(),
            packages=provenance.packages(),
        )

    def save(self, checkpoint: dict[str, Any], details: Save, *, wait: bool) -> None:
        self.settle(wait=True)
        if wait:  # training stands still, so it needs no copy
            self._write(checkpoint, details)
        else:
            self.writing = self.writer.submit(self._write, self.snapshots.take(checkpoint), details)

    def settle(self, *, wait: bool) -> None:
        """Raises what the write in the background has raised."""
        if self.writing is not None and (wait or self.writing.done()):
            writing, self.writing = self.writing, None
            writing.result()

    def _write(self, checkpoint: dict[str, Any], details: Save) -> None:
        began, step, settings = time.monotonic(), checkpoint["global_step"], self.stage.settings.checkpoint
        check_weights(checkpoint["state_dict"], details.trainable, step)
        texts = details.curves.result()
        checkpoint[SECTION]["curves"] = [torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in texts]
        sealed.save(checkpoint, self.folder.checkpoint_at(step), keep=is_milestone(settings, step))
        found = series.seals(self.folder.checkpoints)
        kept = sorted(seal.step for seal in found.values() if seal.keep or seal.step in details.keep)
        self.folder.update(step=step, best=_plain(details.best), kept=kept)
        for path in series.expendable(found, settings.keep_last):
            if found[path].step not in details.keep:
                path.unlink()
        self.longest_write = max(self.longest_write, time.monotonic() - began)

    def finish(self, reached: int, choices: Collection[int], ended_by: str, in_memory: dict[str, Any]) -> int:
        """The result is the first of `choices` that has a checkpoint, or else the last step. Returns its step."""
        step = next((step for step in choices if self.folder.checkpoint_at(step).exists()), reached)
        saved = sealed.load(self.folder.checkpoint_at(step))["state_dict"]
        weights = weights_digest(saved)
        if step == reached and weights != weights_digest({key: in_memory.get(key) for key in saved}):
            log.warning(
                "A hook has changed the weights after the last step. The result holds them as they were before, "
                "so that a later stage can continue. To change what is saved, use on_save_checkpoint."
            )
        modules = {**provenance.user_modules(), **self.folder.record().modules}
        self.folder.update(
            state="done", step=step, reached=reached, ended_by=ended_by, weights=weights, modules=modules, error=None
        )
        return step


def _plain(best: Validated | None) -> dict[str, Any] | None:
    if best is None or not math.isfinite(best.score):
        return None
    return {"step": best.step, "score": best.score, "metrics": best.metrics}
