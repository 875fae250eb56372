"""What a stage starts from: its own checkpoint, a shorter stage's, its parent's, or nothing."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stagewise.checkpoints import sealed, series
from stagewise.checkpoints.portable import decode
from stagewise.checkpoints.weights import SECTION, final_checkpoint
from stagewise.data.place import Place
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.fingerprints import data_identity
from stagewise.plan.stages import Stage
from stagewise.store import atomic, provenance
from stagewise.store.folders import StageFolder
from stagewise.training.cadence import Span

log = logging.getLogger(__name__)


@dataclass
class Origin:
    kind: Literal["fresh", "resume", "full", "weights", "none"]
    step: int
    place: Place
    start: int  # where the stage began
    start_place: Place
    checkpoint: dict[str, Any]

    @property
    def saved(self) -> dict[str, Any]:
        own: dict[str, Any] = self.checkpoint.get(SECTION, {})
        return own

    @property
    def continues(self) -> bool:
        """Whether more than weights carries over."""
        return self.kind in ("resume", "full")


def choose_checkpoint(stage: Stage) -> tuple[Path | None, bool]:
    """The verified file to start from, and whether it is the stage's own. For one process to call."""
    folder = StageFolder(stage.fingerprint)
    own = series.newest(folder.checkpoints)
    if own is None and not folder.record().forced:
        own = _adopt(stage, folder)
    if own is not None or stage.parent is None:
        return own, own is not None
    return final_checkpoint(stage.parent), False


def _adopt(stage: Stage, folder: StageFolder) -> Path | None:
    """Take over the furthest checkpoint of a stage that trained the same steps, but was to end elsewhere."""
    offers = [
        (seal.step, path, other)
        for other in StageFolder.all()
        if other != folder and _trained_alike(other, stage, folder)
        for path, seal in _checkpoints_of(other).items()
    ]
    for step, path, other in sorted(offers, key=lambda offer: -offer[0]):
        try:
            sealed.verify(path)
            saved = decode(sealed.load(path)[SECTION])
        except (sealed.DamagedCheckpoint, FileNotFoundError):
            continue
        place = Place(**saved["place"])
        span = Span.of(stage.settings, saved["start"], Place(**saved["start_place"]))
        if not saved["length_was_read"] and span.overshoot(step, place.epoch, place.step) <= 0:
            log.info("%s trained the same steps up to %d; that result stays as it is.", other.path, step)
            if other.metrics.exists():
                atomic.write_text(folder.metrics, other.metrics.read_text(encoding="utf-8"))
            atomic.give_second_name(path, folder.checkpoint_at(step))
            return folder.checkpoint_at(step)
    return None


def _checkpoints_of(folder: StageFolder) -> dict[Path, sealed.Seal]:
    return {**series.seals(folder.path, folder.checkpoint.name), **series.seals(folder.checkpoints)}


def _trained_alike(other: StageFolder, stage: Stage, folder: StageFolder) -> bool:
    try:
        record = other.record()
    except StagewiseError:  # someone else's damaged or newer folder is no reason to stop
        return False
    return (
        record.lineage == stage.lineage
        and record.built_on == folder.record().built_on
        and record.relied_on.get("validation") in (None, stage.aspects["validation"])
        and not provenance.changed_modules(record.modules)
    )


def open_origin(stage: Stage, path: Path | None, own: bool) -> Origin:
    if path is None:
        return Origin("fresh", 0, Place(0, 0, 0, 0), 0, Place(0, 0, 0, 0), {})
    checkpoint = decode(sealed.load(atomic.wait_until_visible(path)))
    step, saved, settings = checkpoint["global_step"], checkpoint[SECTION], stage.settings
    place = Place(**saved["place"])
    if own:
        return Origin("resume", step, place, saved["start"], Place(**saved["start_place"]), checkpoint)
    if settings.until_step is not None and settings.until_step < step:
        raise ConfigError(
            f"{stage.where('until_step')} is {settings.until_step}, but the stage before has reached step {step}. "
            f"until_step counts from the start of the run; for that many more, write steps: {settings.until_step}."
        )
    if settings.handoff != "full":
        place = Place(step, 0, 0, 0)
    elif saved["data"] != data_identity(settings):
        place = Place(step, place.epoch, place.epoch, 0)
    elif settings.loader.batch_size:
        place = place.for_batch_size(saved["batch_size"], settings.loader.batch_size)
    return Origin(settings.handoff, step, place, step, place, checkpoint)
