"""Tracks the files that the user's code writes outside the results. They are no inputs, but their sources are."""

import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest
from stagewise.plan.job_scopes import objects_of
from stagewise.plan.results import Result
from stagewise.provenance.caches import SourceDigests, renewed_sources, sources_of_written, states_in
from stagewise.provenance.data_files import ANY, MISSING, DataFiles, OwnFiles, state_of_own_file
from stagewise.provenance.journals import Journal
from stagewise.store import atomic, locks
from stagewise.store.built_files import BuiltFilesOfWriter
from stagewise.store.folders import Store, result_folders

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


def _open_journals(store: Store, writer: str) -> Iterator[Journal]:
    """Those of running and of killed jobs."""
    return (Journal(folder).update() for folder in store.path.glob(f"journals/{digest(writer)}-*"))


def own_files(store: Store, writer: str) -> OwnFiles:
    """Return the files that the writer's jobs have written, including running and killed jobs."""
    journals = _open_journals(store, writer)
    return OwnFiles(
        _listed(store, writer) | {path: ANY for journal in journals for path in journal.written | journal.held}
    )


def built_files(store: Store, writer: str) -> BuiltFilesOfWriter:
    return BuiltFilesOfWriter(store, writer, partial(_open_journals, store, writer))


@contextmanager
def open_journal(store: Store, result: Result, output: Path) -> Iterator[None]:
    """Context of one attempt of a job: start its journal, and at the end record the files it wrote."""
    writer = result.writer
    folder = journal_folder(store, writer, output)
    _close(store, writer, folder)
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "job.jsonl").write_text(json.dumps(["job", result.snapshot, objects_of(result)]) + "\n")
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
    FilesOfWriter(store, writer).list_sources(journal)
    built_files(store, writer).list_job(journal)
    shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class FilesOfWriter:
    """Stores the sources of the files that a writer's jobs wrote. See provenance/caches.py."""

    store: Store
    writer: str

    def data_files(self) -> DataFiles:
        return DataFiles(own_files(self.store, self.writer), result_folders(self.store))

    @property
    def _file(self) -> Path:
        """It lists pairs of sources and the files that have them."""
        return self.store.path / "written" / f"{digest(self.writer)}-sources.json"

    def _listed(self) -> dict[str, SourceDigests]:
        with suppress(OSError, ValueError):
            return {path: dict(sources) for sources, paths in json.loads(self._file.read_bytes()) for path in paths}
        return {}

    def sources_of(self, paths: Collection[str]) -> dict[str, SourceDigests]:
        journals = list(_open_journals(self.store, self.writer))  # first, as one goes after its sources are listed
        readers = [journal for journal in journals if not journal.opened.isdisjoint(paths)]
        wanted = {*paths, *(path for journal in readers for path in journal.opened)}
        known, state = self._listed(), states_in(self)
        for journal in journals:
            if not journal.written.isdisjoint(wanted):
                known |= sources_of_written(journal, known, state)
        for journal in readers:
            known |= renewed_sources(journal, known, state)
        return {path: sources for path, sources in known.items() if path in paths}

    def list_sources(self, journal: Journal) -> None:
        """Record what a job that has ended shows about them."""
        before, state = self._listed(), states_in(self)
        new: dict[str, SourceDigests] = {path: {} for path in journal.written & before.keys()}
        new |= sources_of_written(journal, before, state)
        paths = (before.keys() & journal.opened) - journal.written
        read = self.sources_of(paths) if paths else {}  # this journal is still among the open ones
        if changed := {path: sources for path, sources in (read | new).items() if sources != before.get(path, {})}:
            with locks.hold(self.store.lock("written"), lambda holder: None):
                groups = defaultdict(list)
                for path, sources in (self._listed() | changed).items():
                    groups[tuple(sources.items())].append(path)
                atomic.write_text(self._file, json.dumps([group for group in groups.items() if group[0]]))
