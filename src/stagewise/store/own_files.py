"""Tracks the files that the user's code writes outside the results. No job treats them as inputs."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest
from stagewise.provenance.data_files import ANY, MISSING, OwnFiles, state_of_own_file
from stagewise.provenance.recorder import Journal
from stagewise.store import atomic, locks
from stagewise.store.folders import Store

_MAX_HASHED = 1000  # with more files than this, a job records only their sizes


def journal_folder(store: Store, writer: str, output: Path) -> Path:
    """Return the journal folder of the job that writes `output`."""
    return store.path / "journals" / f"{digest(writer)}-{digest(str(output))}"


def _list_file(store: Store, writer: str) -> Path:
    return store.path / "written" / f"{digest(writer)}.json"


def _listed(store: Store, writer: str) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(_list_file(store, writer).read_bytes()))
    return {}


def own_files(store: Store, writer: str) -> OwnFiles:
    """Return the files that the writer's jobs have written, including running and killed jobs."""
    journals = (Journal(folder).update() for folder in store.path.glob(f"journals/{digest(writer)}-*"))
    return OwnFiles(
        _listed(store, writer) | {path: ANY for journal in journals for path in journal.written | journal.held}
    )


@contextmanager
def open_journal(store: Store, writer: str, output: Path) -> Iterator[None]:
    """Context of one attempt of a job: start an empty journal, and at the end record the files it wrote."""
    folder = journal_folder(store, writer, output)
    _close(store, writer, folder)
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(StagewiseError):  # on a full disk, the journal stays for the next attempt
            _close(store, writer, folder)


def _close(store: Store, writer: str, folder: Path) -> None:
    journal = Journal(folder).update()
    paths = journal.written | journal.held
    left = {path: state_of_own_file(path, by_size=len(paths) > _MAX_HASHED) for path in paths}
    left = {path: state for path, state in left.items() if state != MISSING} | dict.fromkeys(journal.rewritten, ANY)
    if left:
        with locks.hold(store.lock("written"), lambda holder: None):
            listed = _listed(store, writer)
            listed |= {path: state for path, state in left.items() if listed.get(path) != ANY}
            atomic.write_text(_list_file(store, writer), json.dumps(listed))
    shutil.rmtree(folder, ignore_errors=True)
