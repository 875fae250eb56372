"""Reads the notes that a job's processes leave: see watching.py."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


class Journal:
    """All that the processes have noted so far. `update` reads what has been added."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stamps: dict[str, set[str | None]] = {}  # by path, the size and time of the file whenever it was opened
        self.in_training: set[str] = set()  # the paths and names that were read outside validation
        self.searches: set[tuple[str, str]] = set()  # each with its kind: "listing" or "pattern"
        self.arguments: set[str] = set()  # the files that were named to other programs
        self.written: set[str] = set()
        self.held: set[str] = set()  # written by earlier jobs, and perhaps again by this one
        self.rewritten: set[str] = set()  # of those, the ones that were there and had been read before
        self.modules: dict[str, str] = {}  # by import name, the path
        self.scripts: set[str] = set()
        self.roots: set[str] = set()
        self.result_files: set[str] = set()  # the names of those that were read in folders of results
        self._positions: dict[Path, int] = {}

    def update(self) -> "Journal":
        for kind, name, *rest in self._new_notes():
            if kind == "read":
                self.stamps.setdefault(name, set()).add(rest[1])
            elif kind in ("listing", "pattern"):
                self.searches.add((kind, name))
            elif kind == "argument":
                self.arguments.add(name)
            elif kind == "write" and name not in self.written:
                self.written.add(name)
                self.rewritten.update([name] if any(self.stamps.get(name, ())) else ())
            elif kind in ("own", "held"):
                (self.written if kind == "own" else self.held).add(name)
            elif kind == "module" and name == "__main__":
                self.scripts.add(rest[0])
            elif kind == "module":
                self.modules[name] = rest[0]
            elif kind in ("root", "result"):
                (self.roots if kind == "root" else self.result_files).add(name)
            if kind in ("read", "listing", "pattern", "argument") and not rest[0]:
                self.in_training.add(name)
        return self

    def _new_notes(self) -> Iterator[list[Any]]:
        for path in sorted(self.folder.glob("*.jsonl")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._positions.get(path, 0))
                whole_lines = file.read().rpartition(b"\n")[0]
                self._positions[path] = self._positions.get(path, 0) + len(whole_lines)
                for line in whole_lines.splitlines():
                    with suppress(ValueError):  # an empty one, or one that a crash has cut off
                        yield json.loads(line)
