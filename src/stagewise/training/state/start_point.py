"""What a stage starts from: its own checkpoint, a shorter stage's, its parent's, or nothing."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stagewise.checkpoints import checksums, retention, single_file
from stagewise.checkpoints.checksums import final_checkpoint
from stagewise.checkpoints.codec import decode
from stagewise.data.position import DataPosition
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.fingerprints import data_identity
from stagewise.plan.stages import Stage
from stagewise.store import atomic, provenance
from stagewise.store.folders import StageFolder
from stagewise.training.control.cadence import StageSpan
from stagewise.training.optim.foreign import step_and_epoch
from stagewise.weights.formats.envelopes import ENTRY_KEY, raw_entry
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)


@dataclass
class StartPoint:
    kind: Literal["fresh", "resume", "full", "weights", "none", "foreign"]
    step: int
    position: DataPosition
    start: int  # where the stage began
    start_position: DataPosition
    checkpoint: dict[str, Any]

    @property
    def saved(self) -> dict[str, Any]:
        own: dict[str, Any] = self.checkpoint.get(ENTRY_KEY, {})
        return own

    @property
    def curves(self) -> list[bytes]:
        """The packed metrics tables of the stages before this one."""
        tables = [table.numpy().tobytes() for table in self.saved.get("curves", ())]
        return tables[:-1] if self.kind == "resume" else tables

    @property
    def own_curve(self) -> bytes | None:
        """On a resume, the packed metrics table up to the checkpoint."""
        tables = self.saved.get("curves") if self.kind == "resume" else None
        return tables[-1].numpy().tobytes() if tables else None

    def selection(self, *, continued: bool) -> dict[str, Any]:
        """Each stage has its own best score, but `continue` goes on with the checkpoint's."""
        saved: dict[str, Any] = self.saved.get("selection", {})
        if self.kind == "resume":
            return saved
        return {"validations": saved.get("validations", [])} if continued else {}

    @property
    def continues(self) -> bool:
        """Whether more than weights carries over."""
        return self.kind in ("resume", "full")


def choose_checkpoint(stage: Stage) -> tuple[Path | None, bool]:
    """The verified file to start from, and whether it is the stage's own. For one process to call."""
    folder = StageFolder(stage.fingerprint)
    own = retention.newest(folder.checkpoints)
    if own is None and not folder.record().forced:
        own = _adopt(stage, folder)
    if own is not None:
        return own, True
    if stage.settings.continues and raw_entry(checkpoint := open_input(stage, stage.settings.continues)):
        checksums.verify(checkpoint.path)
        return checkpoint.path, False
    return final_checkpoint(stage.parent) if stage.parent else None, False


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
            checksums.verify(path)
            saved = decode(single_file.load(path)[ENTRY_KEY])
        except (checksums.DamagedCheckpoint, FileNotFoundError):
            continue
        position = DataPosition(**saved["place"])
        span = StageSpan.of(stage.settings, saved["start"], DataPosition(**saved["start_place"]))
        if not saved["length_was_read"] and span.overshoot(step, position.epoch, position.step) <= 0:
            log.info("%s trained the same steps up to %d; that result stays as it is.", other.path, step)
            folder.update(revision=other.record().revision, modules=other.record().modules)
            atomic.hard_link(path, folder.checkpoint_at(step))
            return folder.checkpoint_at(step)
    return None


def _checkpoints_of(folder: StageFolder) -> dict[Path, checksums.Seal]:
    return {**retention.seals(folder.path, folder.checkpoint.name), **retention.seals(folder.checkpoints)}


def _trained_alike(other: StageFolder, stage: Stage, folder: StageFolder) -> bool:
    try:
        record = other.record()
    except StagewiseError:  # someone else's damaged or newer folder is no reason to stop
        return False
    return (
        record.lineage == stage.lineage
        and record.built_on == folder.record().built_on
        and record.relied_on.get("validation") in (None, stage.aspects["validation"])
        and all(record.relied_on.get(name, value) == value for name, value in stage.certain_aspects.items())
        and record.hash_seed in (None, folder.record().hash_seed)
        and not provenance.changed_modules(record.modules)
    )


def open_start_point(stage: Stage, path: Path | None, own: bool) -> StartPoint:
    if path is None and stage.settings.continues:
        step, epoch = step_and_epoch(open_input(stage, stage.settings.continues))
        _check_length(stage, step)
        return StartPoint(
            "foreign", step, DataPosition(step, epoch, epoch, 0), step, DataPosition(step, epoch, epoch, 0), {}
        )
    if path is None:
        return StartPoint("fresh", 0, DataPosition(0, 0, 0, 0), 0, DataPosition(0, 0, 0, 0), {})
    checkpoint = decode(single_file.load(atomic.wait_until_visible(path)))
    step, saved, settings = checkpoint["global_step"], checkpoint[ENTRY_KEY], stage.settings
    position = DataPosition(**saved["place"])
    if own:
        return StartPoint("resume", step, position, saved["start"], DataPosition(**saved["start_place"]), checkpoint)
    if stage.parent:  # whose result may be its best checkpoint, and not its last
        step = StageFolder(stage.parent).record().reached or step
    _check_length(stage, step)
    if settings.handoff != "full":
        position = DataPosition(step, 0, 0, 0)
    elif saved["data"] != data_identity(settings):
        position = DataPosition(step, position.epoch, position.epoch, 0)
    elif settings.loader.batch_size:
        position = position.for_batch_size(saved["batch_size"], settings.loader.batch_size)
    return StartPoint(settings.handoff, step, position, step, position, checkpoint)


def _check_length(stage: Stage, step: int) -> None:
    if (until := stage.settings.until_step) is not None and until < step:
        raise ConfigError(
            f"{stage.where('until_step')} is {until}, but the stage before has reached step {step}. "
            f"until_step counts from the start of the run; for that many more, write steps: {until}."
        )
