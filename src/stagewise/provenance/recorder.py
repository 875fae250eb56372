"""Works out which code and data a running job has used so far, from its settings and its journal."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from stagewise.provenance import watching
from stagewise.provenance.cache_builders import BuiltFiles, CacheBuilders
from stagewise.provenance.caches import CacheSources, WrittenFiles, modified_at
from stagewise.provenance.data_files import (
    ANY,
    CACHED,
    LISTING,
    MISSING,
    MIXED,
    PATTERN,
    DataFiles,
    OwnFiles,
    by_file,
    covers,
    digest_of,
    fewest_names,
    have_same_files,
    path_of,
    state_of_own_file,
)
from stagewise.provenance.definitions import is_file_name
from stagewise.provenance.journals import Journal
from stagewise.provenance.made_from import Code, Inputs
from stagewise.provenance.packages import imported_packages
from stagewise.provenance.reachability import Reach, imported_modules
from stagewise.provenance.scopes import Scope, files_named_in
from stagewise.provenance.sources import Sources, script_name

_CLOCK_TICK_NANOSECONDS = 20_000_000  # how far a file's mtime may lag the clock
_MAX_REWRITTEN = 1000
_MAX_CACHES = 100
_MAX_WRITTEN = 1000
_FRACTION_OF_TIME = 0.005  # the most that checking the data for changes may take

Describe = Callable[[Reach], Code]
"""Stores the source of the reached modules, and returns their record."""


class Recorder:
    """Records a job's inputs. Create it before the user's code runs, to see the named data in its initial state."""

    def __init__(
        self,
        scope: Scope,
        sources: Sources,
        journal: Journal,
        own: OwnFiles,
        results: Collection[str],
        describe: Describe,
        written: WrittenFiles,
        built: BuiltFiles,
    ) -> None:
        self.scope = scope
        self.sources = sources
        self.journal = journal
        self.describe = describe
        self.counts_validation = True  # whether files that only validation reads are inputs
        self.results = results
        self.untracked = scope.untracked_paths()
        # Files that the user's code wrote earlier are never inputs, whatever this job does to them.
        self.own = OwnFiles(dict.fromkeys(filter(own.holds, own.left), ANY))
        self.own_before = set(self.own.left)
        self.edited_before = 0  # after an edit, a time by which it had been made, in nanoseconds
        self.files = DataFiles(self.own, results)
        self.caches = CacheSources(journal, written)
        self.builders = CacheBuilders(sources, describe, built)
        self.first: dict[str, dict[str, str]] = {}  # by name, the contents when it was first looked at
        self.mixed: set[str] = set()
        self.inherited: set[str] = set()
        self.written_before: dict[str, str] = {}
        self.elsewhere: dict[str, str] = {}  # the earlier attempt's modules that an import by name would not find
        self.stamps_seen: dict[str, int] = {}
        self.has_been_set_up = False
        self.next_look = 0.0
        self.began = time.time_ns() - _CLOCK_TICK_NANOSECONDS
        self._modules_seen = 0
        self._packages: dict[str, str] = {}
        self._reach: tuple[object, Reach, Code] | None = None
        with watching.unwatched():
            self.named = [name for name in scope.named_data(sources, results) if self._is_input(name)]
            self.first = {name: self.files.contents(name, self.untracked) for name in self.named}
            # Compiled code may rewrite them unseen, so have the journal record their final state.
            in_named = (path for path in self.own_before if watching.is_within(path, self.named))
            for path in itertools.islice(in_named, _MAX_REWRITTEN):
                watching.note("held", path)
        self.empty_at_first = {name for name in self.named if not self.first[name]}

    def _is_input(self, name: str) -> bool:
        return not (watching.is_within(path_of(name), [*self.untracked, *self.results]) or self.own.holds(name))

    def packages(self) -> dict[str, str]:
        """Return each package's version as first seen, since an upgrade does not affect a running process."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self._packages = {**imported_packages(), **self._packages}
        return self._packages

    def take_over(self, earlier: Inputs) -> None:
        """Treat the code and data of an earlier attempt as used by this one too."""
        self.journal.roots.update(earlier.code.roots)
        modules = earlier.code.modules.items() if earlier.code.roots else ()
        self.elsewhere = {name: file.path for name, file in modules if file.by_path}
        self.inherited = set(earlier.data)
        written = OwnFiles(earlier.written)  # perhaps on another machine
        self.own.left.update(dict.fromkeys(filter(written.holds, earlier.written), ANY))
        self.written_before = earlier.written

    def inputs(self, *, is_last: bool) -> Inputs:
        """Return the inputs so far. Call it first after setup. Only `is_last` guarantees that all data is rechecked."""
        with watching.unwatched():
            self.journal.update()
            self.own.left.update(dict.fromkeys(self.journal.written, ANY))
            caches = self._possible_caches()
            self.journal.roots |= self.builders.roots_beyond(self._code()[0], caches - self.journal.written)
            reach, code = self._code()
            began = time.monotonic()
            if is_last or began >= self.next_look:
                self._look_for_changes()
                self.next_look = began + (time.monotonic() - began) / _FRACTION_OF_TIME
            in_code = set(files_named_in(reach))
            names = self._names(reach, in_code, caches)
            self.caches.refuse_stale(self.builders.stale)
            data = {name: self._digest(name) for name in sorted(names)}
            read_back, written = self._written_data(data)
        self.has_been_set_up = True
        is_plausible = {*self.journal.stamps, *self.inherited, *in_code, *filter(is_file_name, self.scope.arguments)}
        data = {name: one for name, one in data.items() if one != MISSING or name in is_plausible or ":" in name}
        data = dict(sorted({**dict.fromkeys(read_back, MISSING), **data}.items()))
        holders = [path for path in self.untracked if any(covers(name, path) for name in data)]
        files = {
            name: listed for name in data if name in self.first and (listed := by_file(name, self._contents(name)))
        }
        return Inputs(code=code, data=data, files=files, untracked=holders, written=written)

    def _written_data(self, data: Mapping[str, str]) -> tuple[set[str], dict[str, str]]:
        """Return the names under which the job has read what its code wrote, as after a download, and those files.

        They are no input, but a different file at such a path is, here or on another machine.
        """
        read = self._counted(self.journal.stamps) - self.journal.rewritten
        skipped = [*self.untracked, *self.results]
        paths = [path for path in self.own.left.keys() & read if not watching.is_within(path, skipped)]
        folders = {name for name in data if name in self.named or name in self.inherited}
        names = {name for name in folders if any(covers(name, path) for path in paths)}
        names |= {path for path in paths if not (os.path.isabs(path) or watching.is_within(path, folders))}
        inside = [path for path in self.own.left if path in names or watching.is_within(path, names & folders)]
        if len(inside) > _MAX_WRITTEN:
            return set(), {}
        states = {
            path: state for path in sorted(inside) if (state := state_of_own_file(path, by_size=False)) != MISSING
        }
        names = {name for name in names if name in folders or name in states}
        return names, {**self.written_before, **states}

    def _code(self) -> tuple[Reach, Code]:
        journal = self.journal
        key = (self.scope, len(journal.modules), len(journal.scripts), len(journal.roots))
        if self._reach is None or self._reach[0] != key:
            paths, by_path = journal.imported, {**self.elsewhere, **journal.modules_by_path(self.sources)}
            roots = [*journal.roots, *(f"{script_name(path)}:main" for path in journal.scripts)]
            reach = self.scope.reach(self.sources, by_path, roots)
            foreseen = imported_modules(reach.find, [*reach.modules, *self.scope.other_targets])
            if unforeseen := [f"{name}:*" for name in paths if name not in foreseen]:  # imported by a computed name
                reach = self.scope.reach(self.sources, by_path, [*roots, *unforeseen])
            self._reach = key, reach, self.describe(reach)
        return self._reach[1:]

    def _counted(self, names: Iterable[str]) -> set[str]:
        """Leave out what only validation has read, unless training depends on validation."""
        return {name for name in names if self.counts_validation or path_of(name) in self.journal.in_training}

    def _possible_caches(self) -> set[str]:
        """Return the opened files that the code may have written. Another job may have done so since this one began."""
        return {
            path for path in self._counted(self.journal.opened) if path in self.own_before or not self._is_older(path)
        }

    def _names(self, reach: Reach, in_code: set[str], caches: set[str]) -> set[str]:
        journal = self.journal
        read = {*journal.stamps, *((LISTING if kind == "listing" else PATTERN) + one for kind, one in journal.searches)}
        read |= {path for path in journal.arguments if self._is_older(path)}  # newer ones may be its outputs
        read = self._counted(read)
        behind = self.caches.behind(caches, self._is_input)
        modules = {module.path for module in reach.modules.values()}
        named = self.scope.named_data(self.sources, self.results)
        names = set(filter(self._is_input, {*named, *read, *behind, *self.inherited, *in_code} - modules))
        names = {name for name in names if not self._was_temporary(name)}
        folders = {name for name in {*named, *self.inherited} & names if os.path.isdir(name)}
        cached = {CACHED + path for path in self.caches_read() if path in read}
        return fewest_names(names, folders) | cached

    def caches_read(self) -> list[str]:
        """After an edit, return the files that the code wrote before it and has now read without rewriting."""
        read = (self.own_before & self.journal.stamps.keys()) - self.journal.written if self.edited_before else ()
        return sorted(path for path in read if 0 < modified_at(path) < self.edited_before)[:_MAX_CACHES]

    def _is_older(self, path: str) -> bool:
        """Whether the file was last modified before this job began."""
        stamp = watching.stamp_of(path)
        return stamp is not None and int(stamp.split()[1]) < self.began

    def _was_temporary(self, name: str) -> bool:
        """Whether compiled code or a subprocess created the file during the job, and it is gone again."""
        times = [int(stamp.split()[1]) for stamp in self.journal.stamps.get(name, ()) if stamp]
        return bool(times) and min(times) >= self.began and not os.path.exists(name)

    def _look_for_changes(self) -> None:
        for name, first in self.first.items():
            if name.startswith(CACHED):
                continue
            now = self.files.contents(name, self.untracked)
            # Compiled code writes unseen, so files that appear during setup or in an empty folder are taken as outputs.
            is_setup = not self.has_been_set_up and self.scope.may_download
            if name in self.named and (is_setup or name in self.empty_at_first):
                for path in now.keys() - first.keys():
                    self.own.left[path] = ANY
                    watching.note("own", path)
            before, now = (
                {path: one for path, one in files.items() if not self.own.holds(path)} for files in (first, now)
            )
            if have_same_files(before, now):
                self.first[name] = self.files.contents(name, self.untracked) if before != now else now
            else:
                self.mixed.add(name)

    def _digest(self, name: str) -> str:
        stamps = self.journal.stamps.get(name, set())
        if name not in self.first:
            self.first[name] = self.files.contents(name, self.untracked)
            if stamps - {None, watching.stamp_of(name)}:
                self.mixed.add(name)
        was_touched = len(stamps) > self.stamps_seen.get(name, len(stamps))  # between two times that it was opened
        if was_touched and self.files.contents(name, self.untracked) != self.first[name]:
            self.mixed.add(name)
        self.stamps_seen[name] = len(stamps)
        return MIXED if name in self.mixed else digest_of(self._contents(name))

    def _contents(self, name: str) -> dict[str, str]:
        is_cache = name.startswith(CACHED)
        return {path: one for path, one in self.first[name].items() if is_cache or not self.own.holds(path)}
