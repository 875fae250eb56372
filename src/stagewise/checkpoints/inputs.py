"""The checkpoints that a stage's config names."""

from pathlib import Path

from stagewise import hash_seeds
from stagewise.checkpoints.checksums import final_checkpoint
from stagewise.checkpoints.envelopes import own_section
from stagewise.checkpoints.fetching import open_fetched
from stagewise.checkpoints.formats import Checkpoint, open_checkpoint
from stagewise.errors import StagewiseError, carry_on
from stagewise.plan.stages import Stage
from stagewise.plan.tracking import Tracker
from stagewise.store.folders import StageFolder


def open_input(stage: Stage, source: str) -> Checkpoint:
    """A source of the stage, as it was when the run was planned."""
    if source in stage.sources:
        return open_checkpoint(final_checkpoint(stage.sources[source]))
    located = stage.files[source]
    if located.path is None:
        return open_fetched(located.identity)
    checkpoint = open_checkpoint(Path(located.path))
    if Tracker().files(checkpoint.files) != located.identity:
        raise StagewiseError(f"{located.path} has changed since this run began. To use it as it is now, {carry_on()}.")
    return checkpoint


def hash_seed_of(stage: Stage) -> str:
    """The one that it began with, or else that of the weights which it goes on from: labels keep their numbers."""
    for fingerprint in (stage.fingerprint, *stage.built_on):
        if recorded := StageFolder(fingerprint).record().hash_seed:
            return recorded
    if stage.settings.continues:
        recorded = own_section(open_input(stage, stage.settings.continues)).get("hash_seed")
        if isinstance(recorded, str) and recorded.isdigit():
            return recorded
    return hash_seeds.default()
