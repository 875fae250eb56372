"""Starts a job on a result: takes the folder's lock, runs the job on its run's snapshot, and records what it uses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from stagewise.errors import StagewiseError, carry_on, some_of
from stagewise.plan.results import Result
from stagewise.plan.stages import Stage
from stagewise.provenance import watching
from stagewise.provenance.made_from import Span
from stagewise.provenance.recorder import Journal, Recorder
from stagewise.provenance.scopes import Scope
from stagewise.provenance.sources import Sources
from stagewise.store import atomic, locks
from stagewise.store.folders import StageFolder, Store
from stagewise.store.own_files import journal_folder, open_journal, own_files
from stagewise.store.source_archives import snapshot_file, sources_of, stored_code
from stagewise.store.validity import CurrentInputs, StoredVersion, result_folders

log = logging.getLogger(__name__)


@contextmanager
def watched(store: Store, result: Result, output: Path) -> Iterator[None]:
    """In here, each process of the job that writes `output` imports from the snapshot, and takes notes."""
    snapshot, journal = snapshot_file(store, result), journal_folder(store, result.writer, output)
    results = [str(Path(folder).absolute()) for folder in result_folders(store)]
    with watching.watching(str(journal.absolute()), results, str(snapshot.absolute()) if snapshot else None):
        yield


def start_recorder(store: Store, result: Result, output: Path, scope: Scope) -> Recorder:
    """In the job's first process, before the user's code runs."""
    sources, journal = sources_of(store, result), Journal(journal_folder(store, result.writer, output))
    with watching.unwatched():
        own = own_files(store, result.writer)
        recorder = Recorder(scope, sources, journal, own, result_folders(store), partial(stored_code, store, sources))
    recorder.follows_edit = output.parent.name.partition("-")[
        2
    ].isdigit()  # as it lies beside a result of other code or data
    return recorder


@contextmanager
def recording(store: Store, result: Result, output: Path, scope: Scope) -> Iterator[Recorder]:
    """All of that, for a job of one process."""
    with open_journal(store, result.writer, output), watched(store, result, output):
        yield start_recorder(store, result, output, scope)


def span_so_far(recorder: Recorder, result: Result, *, is_last: bool) -> Span:
    inputs = recorder.inputs(is_last=is_last)
    if is_last and (caches := recorder.caches_read()):
        log.warning(
            "This has read %s, which your code wrote before the last edit. If that is a cache of what has changed, "
            "remove it: this result is then outdated.",
            some_of(caches),
        )
    return Span(**dict(inputs), packages=recorder.packages(), commit=result.commit)


def foreseen_span(store: Store, sources: Sources, scope: Scope) -> Span:
    """Reserves a folder for a job that has yet to run: a run with other code does not take it for its own."""
    with watching.unwatched():
        return Span(code=stored_code(store, sources, scope.reach(sources)))


def refuse_other_inputs(folder: StageFolder, result: Result) -> None:
    """A job may start long after its run has chosen the folder, and must not add to work of other code or data."""
    version, today = StoredVersion.in_folder(folder), CurrentInputs(folder.store, sources_of(folder.store, result))
    if not version.has_work or not version.made_from.spans:
        return
    if folder.record().state == "done":  # for which only another run's code can be new
        codes = [inputs.code for inputs in (*version.kept(), version.made_from.spans[-1])]
        edits = min(map(today.code_edits, codes), key=len)
    else:
        edits = today.outdating(version, result.comparison)
    if edits:
        raise StagewiseError(
            f"{folder.path} holds work of other code or data than this job has: {some_of(edits)}. "
            f"That work stays as it is. To decide what becomes of it, {carry_on()}."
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
                f"Since this run began, another one has taken {folder.path} for other tracked files, another "
                "schedule or other rollbacks. Start the run again, and it gets a folder of its own."
            )
        if not (isinstance(result, Stage) and result.whole_stage):  # a step has its stage's code and data
            refuse_other_inputs(folder, result)
        yield lock
