"""Writes a stage's checkpoints, in the background, and keeps its record current."""

import dataclasses
import logging
import math
import time
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from stagewise.checkpoints import checksums, retention, single_file
from stagewise.checkpoints.snapshots import Snapshots
from stagewise.checkpoints.state_dicts import weights_digest
from stagewise.errors import StagewiseError, carry_on, some_of
from stagewise.plan.stages import Stage
from stagewise.store import atomic, provenance
from stagewise.store.folders import StageFolder
from stagewise.training.control.cadence import is_milestone
from stagewise.training.control.finite_checks import check_weights
from stagewise.training.control.monitors import ValidationResult
from stagewise.weights.formats.envelopes import ENTRY_KEY

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Save:
    """What goes with a checkpoint."""

    curves: Future[list[bytes]]  # done once metrics.csv is safe up to the step
    infinities: Mapping[str, int]  # for each weight to check, how many of its values may be infinite
    keep: Collection[int]  # the steps of the best checkpoints
    best: ValidationResult | None


class CheckpointWriter:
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
        unrecorded = provenance.user_modules().keys() - earlier.keys()
        if resumed and unrecorded and not self.folder.record().revision:
            log.warning(
                "The release that began this stage did not record %s. If that code has changed, use --forcerun.",
                some_of(sorted(unrecorded)),
            )
        self.folder.rely_on({**{name: self.stage.aspects[name] for name in aspects}, **self.stage.certain_aspects})
        self.folder.update(
            step=step,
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
        check_weights(checkpoint["state_dict"], details.infinities, step)
        texts = details.curves.result()
        checkpoint[ENTRY_KEY]["curves"] = [torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in texts]
        single_file.save(checkpoint, self.folder.checkpoint_at(step), keep=is_milestone(settings, step))
        found = retention.seals(self.folder.checkpoints)
        kept = sorted(seal.step for seal in found.values() if seal.keep or seal.step in details.keep)
        self.folder.update(step=step, best=_plain(details.best), kept=kept)
        for path in retention.expendable(found, settings.keep_last):
            if found[path].step not in details.keep:
                path.unlink()
        self.longest_write = max(self.longest_write, time.monotonic() - began)

    def finish(self, reached: int, best: int | None, ended_by: str, in_memory: dict[str, Any]) -> int:
        """The result is the step `best`, or else the last. Returns its step."""
        step = reached if best is None else best
        if step != reached:
            if problem := self.problem_with_best(step):
                raise StagewiseError(problem)
            with atomic.replacing(self.folder.metrics_copy) as temporary:
                temporary.write_bytes(zlib.compress(self.folder.metrics.read_bytes(), 1))
        checkpoint = single_file.load(self.folder.checkpoint_at(step))
        saved = checkpoint["state_dict"]
        weights = weights_digest(saved)
        if step == reached and weights != weights_digest({key: in_memory.get(key) for key in saved}):
            log.warning(
                "A hook has changed the weights after the last step. The result holds them as they were before, "
                "so that a later stage can continue. To change what is saved, use on_save_checkpoint."
            )
        modules = {**provenance.user_modules(), **self.folder.record().modules}
        self.folder.remove_derived_files()
        self.folder.checkpoint.unlink(missing_ok=True)
        self.folder.update(
            state="done",
            step=step,
            reached=reached,
            ended_by=ended_by,
            weights=weights,
            modules=modules,
            hugging_face=bool(checkpoint[ENTRY_KEY]["hugging_face"]),
            error=None,
        )
        return step

    def problem_with_best(self, step: int) -> str | None:
        """Why the checkpoint of the best step cannot be the result, if it cannot."""
        path = self.folder.checkpoint_at(step)
        try:
            checksums.verify(path)
        except (FileNotFoundError, checksums.DamagedCheckpoint):
            return (
                f"The best checkpoint, {path}, is {'damaged' if path.exists() else 'missing'}. Restore it from a "
                f"backup; or, to train those steps again, remove the checkpoints from step {step} on. "
                f"Then {carry_on()}."
            )
        return None


def _plain(best: ValidationResult | None) -> dict[str, Any] | None:
    if best is None or not math.isfinite(best.score):
        return None
    return {"step": best.step, "score": best.score, "metrics": best.metrics}
