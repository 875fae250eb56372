"""Reads the journal that the processes of a job write through watching.py."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.provenance.data_files import LISTING, PATTERN, covers
from stagewise.provenance.sources import Sources, script_name
from stagewise.provenance.watching import ONE_BY_ONE, kept_source

_MOST_READS = 100_000  # each epoch's workers log theirs again
_PREFIXES = {"read": "", "argument": "", "listing": LISTING, "pattern": PATTERN}


class Journal:
    """The file accesses and imports that a job's processes have logged. `update` reads the new entries."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stamps: dict[str, set[str | None]] = {}  # by path, the file's size and mtime each time it was opened
        self.first_read: dict[str, int] = {}  # by data name, the time in nanoseconds
        self.reads: list[tuple[int, str]] = []  # the same pairs, and one for each time after another file was written
        self.writes: dict[str, tuple[int, Path]] = {}  # by path, when it was last seen open, and the process's log
        self.stacks: dict[str, tuple[int, tuple[str, ...]]] = {}  # by path, when and in which definitions it was opened
        self.snapshot: str | None = None  # the archive that the job imports from
        self.objects: list[list[str]] = []  # for each object in the job's settings, its target and those within it
        self.recalled: set[str] = set()  # files that were read where no data is, as in a .cache folder
        self.in_training: set[str] = set()  # the paths and names that were read outside validation
        self.searches: set[tuple[str, str]] = set()  # each with its kind: "listing" or "pattern"
        self.arguments: set[str] = set()  # files passed to subprocesses
        self.written: set[str] = set()
        self.held: set[str] = set()  # written by earlier jobs, and perhaps again by this one
        self.modules: dict[str, str] = {}  # by import name, the path
        self.scripts: set[str] = set()
        self.roots: set[str] = set()
        self.result_files: set[str] = set()  # the base names of files read in result folders
        self._found_at: dict[str, int] = {}  # by path, when it was first opened for reading while it existed
        self._written_at: dict[str, int] = {}  # by path, when it was first opened for writing
        self._positions: dict[Path, int] = {}

    def update(self) -> "Journal":
        for log, (kind, name, *rest) in self._new_notes():
            time = rest[-1] if rest and type(rest[-1]) is int else 0  # format 1 logged none
            if kind == "read":
                self.stamps.setdefault(name, set()).add(rest[1])
                if rest[1]:
                    self._found_at[name] = min(time, self._found_at.get(name, time))
            elif kind in ("listing", "pattern"):
                self.searches.add((kind, name))
            elif kind == "argument":
                self.arguments.add(name)
            elif kind == "write":
                self.written.add(name)
                self._written_at[name] = min(time, self._written_at.get(name, time))
            elif kind in ("own", "cache", "held"):
                (self.held if kind == "held" else self.written).add(name)
            elif kind == "module" and name == "__main__":
                self.scripts.add(rest[0])
            elif kind == "module":
                self.modules[name] = rest[0]
            elif kind in ("root", "result"):
                (self.roots if kind == "root" else self.result_files).add(name)
            elif kind == "recalled":
                self.recalled.add(name)
            elif kind == "stack":
                self.stacks[name] = max((time, tuple(rest[0])), self.stacks.get(name, (0, ())))
            elif kind == "job":
                self.snapshot, self.objects = name, rest[0]
            if (kind in _PREFIXES or kind == "recalled") and not rest[0]:
                self.in_training.add(name)
            self._note_time(kind, name, time, log)
        return self

    def _note_time(self, kind: str, name: str, time: int, log: Path) -> None:
        if kind == "own":  # it was only found later, so its mtime tells more
            self.writes.setdefault(name, (0, log))
        elif kind in ("write", "cache", "filling"):
            self.writes[name] = max((time, log), self.writes.get(name, (0, log)))
        elif kind in _PREFIXES or kind == "between":
            name = _PREFIXES.get(kind, "") + name
            self.first_read[name] = min(time, self.first_read.get(name, time))
            self.reads += [(time, name)] * (len(self.reads) < _MOST_READS)

    @property
    def rewritten(self) -> set[str]:
        """The files that the job has read, and has written afterwards."""
        return {path for path, time in self._written_at.items() if self._found_at.get(path, time + 1) <= time}

    @property
    def opened(self) -> set[str]:
        """The files that the job has opened for reading, whether they can be data or not."""
        return self.stamps.keys() | self.recalled

    def has_read(self, name: str) -> bool:
        """Whether the job has read this data. Of many files, only the first and a pattern are logged."""
        patterns = (PATTERN + one for kind, one in self.searches if kind == "pattern")
        return name in self.first_read or (
            len(self.stamps) >= ONE_BY_ONE and any(covers(one, name) for one in patterns)
        )

    @property
    def imported(self) -> dict[str, str]:
        """By name, the path of each of the user's modules and scripts that the job has run, but has not written."""
        paths = {**self.modules, **{script_name(path): path for path in self.scripts}}
        return {name: path for name, path in paths.items() if path not in self.written}

    def modules_by_path(self, sources: Sources) -> dict[str, str]:
        """Return the modules that an import by name would not find. Those that its snapshot lacked join `sources`."""
        paths = self.imported
        for path in paths.values():
            with suppress(FileNotFoundError):  # saved there only if the snapshot lacked it
                sources.texts[path] = Path(kept_source(str(self.folder), path)).read_bytes()
        return {name: path for name, path in paths.items() if getattr(sources.by_name(name), "path", "") != path}

    def _new_notes(self) -> Iterator[tuple[Path, list[Any]]]:
        for path in sorted(self.folder.glob("*.jsonl")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._positions.get(path, 0))
                whole_lines = file.read().rpartition(b"\n")[0]
                self._positions[path] = self._positions.get(path, 0) + len(whole_lines)
                for line in whole_lines.splitlines():
                    with suppress(ValueError):  # an empty line, or one that a crash cut off
                        yield path, json.loads(line)
