"""Starts a job on a result: takes the folder's lock, runs the job on its run's snapshot, and records what it uses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from stagewise.errors import StagewiseError, how_to_continue, some_of
from stagewise.plan.results import Result
from stagewise.plan.stages import Stage
from stagewise.provenance import watching
from stagewise.provenance.journals import Journal
from stagewise.provenance.made_from import Span
from stagewise.provenance.recorder import Recorder
from stagewise.provenance.scopes import Scope
from stagewise.provenance.sources import Sources
from stagewise.store import atomic, locks
from stagewise.store.folders import StageFolder, Store, result_folders
from stagewise.store.own_files import FilesOfWriter, built_files, journal_folder, open_journal, own_files
from stagewise.store.source_archives import snapshot_file, sources_of, stored_code
from stagewise.store.validity import CurrentInputs, StoredVersion

log = logging.getLogger(__name__)


@contextmanager
def watched(store: Store, result: Result, output: Path) -> Iterator[None]:
    """Context in which the processes of the job that writes `output` import from the snapshot and log their reads."""
    snapshot, journal = snapshot_file(store, result), journal_folder(store, result.writer, output)
    results = [str(Path(folder).absolute()) for folder in result_folders(store)]
    with watching.watching(str(journal.absolute()), results, str(snapshot.absolute()) if snapshot else None):
        yield


@contextmanager
def journaled(store: Store, result: Result, output: Path) -> Iterator[None]:
    """Context that opens the journal and watches, for a single-process job."""
    with open_journal(store, result, output), watched(store, result, output):
        yield


def start_recorder(store: Store, result: Result, output: Path, scope: Scope) -> Recorder:
    """Create the job's recorder. Call this in the job's main process, before the user's code runs."""
    sources, journal = sources_of(store, result), Journal(journal_folder(store, result.writer, output))
    with watching.unwatched():
        own, built = own_files(store, result.writer), built_files(store, result.writer)
        describe, written = partial(stored_code, store, sources), FilesOfWriter(store, result.writer)
        recorder = Recorder(scope, sources, journal, own, result_folders(store), describe, written, built)
    # A suffix such as -2 means that a result of different code or data exists.
    if output.parent.name.partition("-")[2].isdigit():
        recorder.edited_before = result.planned_at or recorder.began
    return recorder


@contextmanager
def recording(store: Store, result: Result, output: Path, scope: Scope) -> Iterator[Recorder]:
    """Like `journaled`, with a recorder."""
    with journaled(store, result, output):
        yield start_recorder(store, result, output, scope)


def span_so_far(recorder: Recorder, result: Result, *, is_last: bool) -> Span:
    inputs = recorder.inputs(is_last=is_last)
    if is_last and (caches := recorder.caches_read()):
        log.warning(
            "This job has read %s, which your code wrote before the last edit. If that is a cache of what has changed, "
            "remove it: this result is then outdated.",
            some_of(caches),
        )
    return Span(**dict(inputs), packages=recorder.packages(), commit=result.commit)


def reservation_span(store: Store, sources: Sources, scope: Scope) -> Span:
    """Return a span that reserves a folder for a future job, so that a run with different code does not take it."""
    with watching.unwatched():
        return Span(code=stored_code(store, sources, scope.reach(sources)))


def refuse_changed_inputs(folder: StageFolder, result: Result) -> None:
    """Raise if the folder holds work from different code or data. A job may start long after it was planned."""
    version, current = StoredVersion.in_folder(folder), CurrentInputs.of_job(folder.store, result)
    if not version.has_work or not version.made_from.spans:
        return
    if folder.record().state == "done":  # then only another run's code can differ
        codes = [inputs.code for inputs in (*version.kept(), version.made_from.spans[-1])]
        edits = min(map(current.code_edits, codes), key=len)
    else:
        edits = current.outdating(version, result.comparison)
    if edits:
        raise StagewiseError(
            f"{folder.path} holds work from different code or data than this job's: {some_of(edits)}. "
            f"That work is left unchanged. To decide what to do with it, {how_to_continue()}."
        )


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
                f"Since this run began, another run has taken {folder.path} for different tracked files, a "
                "different schedule or different rollbacks. Start the run again to get a separate folder."
            )
        if not (isinstance(result, Stage) and result.whole_stage):  # a step has its stage's code and data
            refuse_changed_inputs(folder, result)
        yield lock
