"""The checkpoints that a stage's config names."""

from pathlib import Path

from stagewise.checkpoints.checksums import final_checkpoint
from stagewise.checkpoints.fetching import open_fetched
from stagewise.checkpoints.formats import Checkpoint, open_checkpoint
from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.plan.tracking import Tracker


def open_input(stage: Stage, source: str) -> Checkpoint:
    """A source of the stage, as it was when the run was planned."""
    if source in stage.sources:
        return open_checkpoint(final_checkpoint(stage.sources[source]))
    located = stage.files[source]
    if located.path is None:
        return open_fetched(located.identity)
    checkpoint = open_checkpoint(Path(located.path))
    if Tracker().files(checkpoint.files) != located.identity:
        raise StagewiseError(f"{located.path} has changed since this run began. Run the same command again.")
    return checkpoint
