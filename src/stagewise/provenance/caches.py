"""A file that the user's code wrote may stand in for the data that it had just read: the file's sources.

A later job that reads such a cache depends on those sources, and must not use it once they have changed.
"""

import functools
import os
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from stagewise.errors import StagewiseError, some_of
from stagewise.provenance.data_files import LISTING, MISSING, MIXED, DataFiles, digest_of, path_of
from stagewise.provenance.journals import Journal
from stagewise.provenance.watching import MOST_ORDERED

_MOST_NAMED = 8

SourceDigests = dict[str, str]
"""By data name, its digest when the cache was written; MIXED if that is unknown."""
StaleCaches = list[tuple[str, str]]
"""Pairs of a cache and what has changed since it was written."""


class WrittenFiles(Protocol):
    """What the store knows about the files that the code wrote. Other jobs may be adding to it."""

    def sources_of(self, paths: Collection[str]) -> Mapping[str, SourceDigests]: ...

    def data_files(self) -> DataFiles:
        """The data without those files."""


class SourceState(NamedTuple):
    """A source as it is now."""

    digest: str
    modified: int  # the latest of its files, in nanoseconds
    replaced: int  # the same, but also if a file has come with an older date

    @classmethod
    def of(cls, name: str, files: DataFiles) -> "SourceState":
        contents, modified, replaced = files.contents(name, ()), 0, 0
        folders = {os.path.dirname(path) or "." for path in contents if path != name}  # which show a removal
        for path in (*contents, *folders):
            with suppress(OSError):
                status = os.stat(path)
                modified = max(modified, 0 if path in folders or name.startswith(LISTING) else status.st_mtime_ns)
                replaced = max(replaced, status.st_mtime_ns, status.st_ctime_ns)
        return cls(digest_of(contents), modified, replaced)

    def digest_at(self, time: int) -> str:
        """Return the digest that it had at that time."""
        return self.digest if self.modified <= time else MIXED

    def makes_stale(self, digest: str, written_at: int) -> bool:
        """As for make, a cache that is newer than its source is not stale. So `touch` accepts one."""
        return self.modified > written_at if digest == MIXED else self.digest != digest and self.replaced > written_at


StateOf = Callable[[str], SourceState]


def states_in(written: WrittenFiles) -> StateOf:
    """Return a function that looks at each source once."""
    files = functools.cache(written.data_files)
    return functools.cache(lambda name: SourceState.of(name, files()))


def sources_of_written(
    journal: Journal, known: Mapping[str, SourceDigests], state: StateOf
) -> dict[str, SourceDigests]:
    """For each file that the job wrote, return the data that it had last read before that file was complete.

    What it had read before its process completed an earlier file has gone into that one. So the caches of two corpora
    each have their own source. A cache of another cache also has that one's sources, which outlast its removal.
    """
    if len(journal.writes) >= MOST_ORDERED:
        return {}
    modified = {path: modified_at(path) for path in journal.writes if has_contents(path)}
    ends = {path: max(time, journal.writes[path][0]) for path, time in modified.items()}
    # Opening a file before it is written only shows that it is missing.
    reads = sorted(read for read in journal.reads if read[1] not in journal.writes or read[0] >= ends.get(read[1], 0))
    times = [time for time, _ in reads]
    found: dict[str, SourceDigests] = {}
    for path in sorted(ends, key=ends.__getitem__):
        stop, process = bisect_right(times, ends[path]), journal.writes[path][1]
        earlier = [
            end for one, end in ends.items() if journal.writes[one][1] == process and stop and end < times[stop - 1]
        ]
        names = {name for _, name in reads[bisect_left(times, max(earlier, default=0)) : stop]} - {path}
        sources = {name: state(name).digest_at(ends[path]) for name in sorted(names)}
        # Another cache is a source only if no data is: the code may have read it just before, for its own sake.
        data = {name: one for name, one in sources.items() if one != MISSING}
        behind = (found.get(name) or known.get(name, {}) for name in sources)
        found[path] = data or {
            **{name: one for each in behind for name, one in each.items() if name != path},
            **sources,
        }
    return found


def has_contents(path: str) -> bool:
    """False for a lock or a marker."""
    with suppress(OSError):
        return os.path.getsize(path) > 0
    return False


def renewed_sources(journal: Journal, known: Mapping[str, SourceDigests], state: StateOf) -> dict[str, SourceDigests]:
    """Return the sources of the files that the job has read, with the current digest of each that it has seen.

    It has seen one that it read itself, or through a cache that is up to date. No other file stands in for that one.
    """
    read = {path: known[path] for path in known.keys() & journal.opened}
    seen = {
        name: digest
        for sources in read.values()
        for name, recorded in sources.items()
        if (digest := state(name).digest) in (recorded, state(name).digest_at(journal.first_read.get(name, -1)))
    }
    return {path: {name: seen.get(name, one) for name, one in sources.items()} for path, sources in read.items()}


class CacheSources:
    """Finds the sources behind the caches that one job reads."""

    def __init__(self, journal: Journal, written: WrittenFiles) -> None:
        self.journal = journal
        self.written = written
        self.sources: dict[str, SourceDigests] = {}  # by cache
        self.stale: StaleCaches = []
        self._asked: set[str] = set()
        self._state = states_in(written)  # the recorder notices a source that changes while this job runs

    def behind(self, paths: Iterable[str], is_input: Callable[[str], bool]) -> set[str]:
        """Return the sources that the job has not read itself. One that has changed makes its cache `stale`."""
        found: set[str] = set()
        seen = waiting = set(paths) - self.journal.written
        while waiting:  # a cache may have been made from another
            if new := waiting - self._asked:
                self.sources.update(self.written.sources_of(new))
                self._asked |= new
            caches = sorted(waiting & self.sources.keys())
            names = {name for cache in caches for name in self.sources[cache]}
            unread = {name for name in names if not self.journal.has_read(name)}
            # One that is missing may have been deleted to save space.
            inputs = {name for name in filter(is_input, unread) if self._state(name).digest != MISSING}
            self._find_stale(caches, inputs)
            found |= inputs
            waiting = unread - seen - self.journal.written
            seen = seen | waiting
        return found

    def _find_stale(self, caches: list[str], names: set[str]) -> None:
        self.stale += [
            (cache, f"{path_of(name)} changed")
            for cache in caches
            if (written_at := modified_at(cache))
            for name, digest in self.sources[cache].items()
            if name in names and self._state(name).makes_stale(digest, written_at)
        ]

    def refuse_stale(self, others: StaleCaches) -> None:
        """Raise if a cache is stale, here or among the `others`. One error names all, since a `touch` accepts all."""
        if not (stale := self.stale + others):
            return
        made = sources_of_written(self.journal, {}, self._state)  # this job may have built on them already
        stale += [(path, change) for cache, change in stale for path in made if cache in made[path]]
        files, changes = (list(dict.fromkeys(column)) for column in zip(*stale, strict=True))
        if len(files) > _MOST_NAMED:
            counts = Counter(os.path.dirname(path) or "." for path in files)
            files = [f"{count} file{'s' * (count > 1)} in {folder}/" for folder, count in counts.items()]
        raise StagewiseError(
            f"A cache seems to be stale: {some_of(sorted(files))}. Since your code wrote it, {some_of(changes)}. "
            "Remove the cache, or `touch` it if the change does not affect it. Then run again."
        )


def modified_at(path: str) -> int:
    """In nanoseconds; 0 for a missing file."""
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
