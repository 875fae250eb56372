"""Stores which code has built the files that a writer's jobs wrote. See provenance/cache_builders.py."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stagewise.plan.fingerprints import digest
from stagewise.provenance.cache_builders import Built, built_by_job
from stagewise.provenance.journals import Journal
from stagewise.provenance.made_from import Code
from stagewise.provenance.sources import Sources
from stagewise.store import atomic, locks
from stagewise.store.folders import Store
from stagewise.store.source_archives import read_own_archive, stored_code


@dataclass(frozen=True)
class BuiltFilesOfWriter:
    store: Store
    writer: str
    open_journals: Callable[[], Iterable[Journal]]

    @property
    def _file(self) -> Path:
        """It lists pairs of a builder and its files."""
        return self.store.path / "written" / f"{digest(self.writer)}-builders.json"

    def _listed(self) -> dict[str, Built]:
        with suppress(OSError, ValueError):
            pairs = [(Code(**builder), files) for builder, files in json.loads(self._file.read_bytes())]
            return {path: Built(builder, *times) for builder, files in pairs for path, times in files.items()}
        return {}

    def read_archive(self, name: str | None) -> Mapping[str, bytes]:
        return read_own_archive(self.store, name)

    def _built_by(self, journal: Journal, paths: Collection[str]) -> dict[str, Built | None]:
        sources = Sources(self.read_archive(journal.snapshot) if paths else {})
        return built_by_job(journal, paths, sources, partial(stored_code, self.store, sources))

    def current(self) -> dict[str, Built]:
        journals = list(self.open_journals())  # first, as one goes after its files are listed
        known = self._listed()
        for journal in journals:
            known = _merged(known, self._built_by(journal, _written_since(known, journal)))
        return known

    def list_job(self, journal: Journal) -> None:
        """Record the files of a job that has ended."""
        files, listed = self._built_by(journal, journal.stacks), self._listed()
        newer = _written_since(listed, journal)
        # Two jobs may have built the same cache side by side. The mtime is that of the one that ends last.
        twice = {path for path, one in files.items() if one and path in listed and one.builder == listed[path].builder}
        self.update({path: files[path] for path in newer | twice})

    def update(self, files: Mapping[str, Built | None]) -> None:
        if not files or _merged(listed := self._listed(), files) == listed:
            return
        with locks.hold(self.store.lock("written"), lambda holder: None):
            groups: dict[str, dict[str, tuple[int, int]]] = {}
            for path, one in _merged(self._listed(), files).items():
                groups.setdefault(one.builder.model_dump_json(), {})[path] = one.opened, one.modified
            atomic.write_text(self._file, json.dumps([[json.loads(code), paths] for code, paths in groups.items()]))


def _written_since(known: Mapping[str, Built], journal: Journal) -> set[str]:
    return {path for path, (time, _) in journal.stacks.items() if path not in known or time > known[path].opened}


def _merged(known: Mapping[str, Built], files: Mapping[str, Built | None]) -> dict[str, Built]:
    return {path: one for path, one in {**known, **files}.items() if one}
