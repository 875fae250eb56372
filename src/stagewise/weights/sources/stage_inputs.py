"""The checkpoints that a stage's config names."""

from pathlib import Path

from stagewise.checkpoints.checksums import verified_result
from stagewise.errors import StagewiseError, how_to_continue
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.plan.tracked_files import FileHasher
from stagewise.runtime import hash_seeds
from stagewise.store.folders import Store
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.weight_entries import raw_entry
from stagewise.weights.sources.fetching import open_fetched
from stagewise.weights.sources.locating import open_local, verified


def open_input(store: Store, stage: Stage, source: str) -> CheckpointFile:
    """Open a source of the stage, as it was when the run was planned."""
    if source in stage.sources:
        return open_checkpoint(verified_result(store.folder(stage.sources[source])))
    located = stage.files[source]
    if located.path is None:
        return open_fetched(store.source(located.identity))
    if located.is_result:
        return verified(open_local(located.path))
    checkpoint = open_checkpoint(Path(located.path))
    if FileHasher().files(checkpoint.files) != located.identity:
        raise StagewiseError(
            f"{located.path} has changed since this run began. To use it as it is now, {how_to_continue()}."
        )
    return verified(checkpoint)


def hash_seed_of(store: Store, result: Stage | Task) -> str:
    """Return the hash seed that the stage, or else its initial weights, began with, so that labels keep their ids."""
    whole_stage = [result.whole_stage] if isinstance(result, Stage) and result.whole_stage else []
    for fingerprint in (result.fingerprint, *whole_stage, *result.built_on):
        if recorded := store.folder(fingerprint).record().hash_seed:
            return recorded
    if isinstance(result, Stage) and result.settings.continues:
        recorded = raw_entry(open_input(store, result, result.settings.continues)).get("hash_seed")
        if isinstance(recorded, str) and recorded.isdigit():
            return recorded
    return hash_seeds.default()
