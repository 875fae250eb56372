"""Becoming the one writer of a stage's or a task's folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from stagewise.errors import StagewiseError
from stagewise.plan.results import Result
from stagewise.plan.stages import Stage
from stagewise.store import atomic, locks
from stagewise.store.folders import StageFolder
from stagewise.store.recording import refuse_other_inputs

log = logging.getLogger(__name__)


@contextmanager
def sole_writer(folder: StageFolder, result: Result) -> Iterator[locks.Descriptors]:
    """Hold the folder's lock, and yield its descriptors. A result that is outdated is set aside first."""
    noun = result.KIND.lower()
    announced: set[str] = set()

    def announce(holder: str) -> None:
        if holder not in announced:
            announced.add(holder)
            log.info("Waiting for the %s's other writer: %s.", noun, holder)

    with locks.hold(folder.lock, announce) as lock:
        atomic.refresh_listing(folder.path)
        if folder.is_built_on_replaced():
            moved_to = folder.set_aside()
            log.info("What this %s was built on has changed. Its result is now in %s.", noun, moved_to)
        if result.conflicts_with(folder.made_from.conditions):
            raise StagewiseError(
                f"Since this run began, another one has taken {folder.path} for other tracked files, another "
                "schedule or other rollbacks. Start the run again, and it gets a folder of its own."
            )
        if not (isinstance(result, Stage) and result.whole_stage):  # a step has its stage's code and data
            refuse_other_inputs(folder, result)
        yield lock
