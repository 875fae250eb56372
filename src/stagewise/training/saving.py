"""Writes a stage's checkpoints and keeps its record current."""

import logging
from typing import Any

from stagewise.checkpoints import sealed, series
from stagewise.checkpoints.weights import weights_digest
from stagewise.plan.stages import Stage
from stagewise.store import provenance
from stagewise.store.folders import StageFolder
from stagewise.training.cadence import is_milestone

log = logging.getLogger(__name__)


class Saver:
    """For the first process only."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.folder = StageFolder(stage.fingerprint)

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

    def save(self, checkpoint: dict[str, Any]) -> None:
        step, settings = checkpoint["global_step"], self.stage.settings.checkpoint
        sealed.save(checkpoint, self.folder.checkpoint_at(step), keep=is_milestone(settings, step))
        self.folder.update(step=step)
        for path in series.expendable(series.seals(self.folder.checkpoints), settings.keep_last):
            path.unlink()

    def finish(self, step: int, in_memory: dict[str, Any]) -> None:
        saved = sealed.load(self.folder.checkpoint_at(step))["state_dict"]
        weights = weights_digest(saved)
        if weights != weights_digest({key: in_memory.get(key) for key in saved}):
            log.warning(
                "A hook has changed the weights after the last step. The result holds them as they were before, "
                "so that a later stage can continue. To change what is saved, use on_save_checkpoint."
            )
        modules = {**provenance.user_modules(), **self.folder.record().modules}
        self.folder.update(state="done", step=step, weights=weights, modules=modules, error=None)
