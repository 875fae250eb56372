"""A snapshot of the user's source files, and how imports resolve to them."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.file_digests import text_digest
from stagewise.provenance.made_from import Code, SourceFile
from stagewise.provenance.reachability import Find, Module
from stagewise.provenance.watching import is_installed, project_path

NOTEBOOK = "<notebook>"
"""The pseudo-path of the definitions in a notebook or a calling script."""
MAX_FILES = 20_000
MAX_MEGABYTES = 200

_NO_SOURCE = ("__pycache__", "node_modules", "site-packages")
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta", "_store")
_ENTRIES_OF_A_DATA_FOLDER = 2000


def project_files(suffixes: tuple[str, ...]) -> Iterator[str]:
    """Yield the project's files with these suffixes, skipping hidden folders, environments, results and data."""
    for top in sorted(os.scandir(), key=lambda entry: entry.name):
        waiting, other_entries = deque([top]), 0
        while waiting and other_entries < _ENTRIES_OF_A_DATA_FOLDER:
            entry = waiting.popleft()
            if entry.name.startswith(".") or entry.name in _NO_SOURCE:
                continue
            if entry.is_dir(follow_symlinks=False):
                with suppress(OSError):
                    inner = _first_entries(entry.path, suffixes)
                    if not any(one.name in _MARKS_OF_AN_ENVIRONMENT for one in inner):
                        waiting.extendleft(one for one in inner if one.name.endswith(suffixes))
                        waiting.extend(one for one in inner if one.is_dir(follow_symlinks=False))
                        other_entries += len(inner)
            elif entry.name.endswith(suffixes) and entry.is_file():
                other_entries = 0
                yield entry.path.removeprefix("./")


def _first_entries(folder: str, suffixes: tuple[str, ...]) -> list[os.DirEntry[str]]:
    entries, others = [], 0
    with os.scandir(folder) as listing:
        for entry in listing:
            entries.append(entry)
            others = 0 if entry.name.endswith(suffixes) else others + 1
            if others == _ENTRIES_OF_A_DATA_FOLDER:
                break
    return sorted(entries, key=lambda entry: entry.name)


class Sources:
    """The user's source files. `texts` is a snapshot by path; a file that it lacks is read from disk, once."""

    def __init__(self, texts: Mapping[str, bytes] | None = None) -> None:
        self.texts = dict(texts or {})
        self._absent: set[str] = set()
        self._by_name: dict[tuple[str, tuple[str, ...]], Module | None] = {}
        self._folders: dict[str, list[str]] = {}
        self._bytes = 0

    def read_project(self) -> None:
        """Make this a snapshot of all the project's source."""
        for path in project_files((".py",)):
            self.read(path)

    def read(self, path: str) -> bytes | None:
        if path not in self.texts and path not in self._absent:
            try:
                self._refuse_too_much(path, Path(path).stat().st_size)
                self.texts[path] = Path(path).read_bytes()
            except (OSError, ValueError):
                self._absent.add(path)
        return self.texts.get(path)

    def _refuse_too_much(self, path: str, size: int) -> None:
        self._bytes += size
        if len(self.texts) >= MAX_FILES or self._bytes > MAX_MEGABYTES * 10**6:
            raise StagewiseError(
                f"The project's source exceeds the limit of {MAX_FILES:,} files or {MAX_MEGABYTES} MB at {path}. "
                "A run takes a snapshot of all .py files in the working directory, so move those that it "
                "does not need into a hidden folder, or out of the project."
            )

    def finder(self, by_path: Mapping[str, str], fallback: Mapping[str, str] | None = None) -> Find:
        """Return a finder that resolves modules as a job does. `by_path` is tried first, and `fallback` last."""
        folders = tuple(dict.fromkeys(_search_folder(name, path) for name, path in by_path.items()))

        def find(name: str) -> Module | None:
            if name in by_path:
                return self._module(name, [by_path[name]])
            return self.by_name(name, folders) or self._module(name, [(fallback or {}).get(name, "")])

        return find

    def by_name(self, name: str, folders: tuple[str, ...] = ()) -> Module | None:
        """What an import finds, if these folders come first on the path."""
        if (name, folders) not in self._by_name:
            first, *rest = parts = name.split(".")
            stems = [str(Path(folder, *parts)) for folder in (*folders, "")]
            stems += [str(Path(stem, *rest)) for stem in self._elsewhere(first)]
            paths = [project_path(stem) + ending for stem in stems for ending in ("/__init__.py", ".py")]
            is_name = all(part.isidentifier() for part in parts) and first != "stagewise"
            found = self._module(name, [NOTEBOOK] if name == "__main__" else paths) if is_name else None
            self._by_name[name, folders] = found
        return self._by_name[name, folders]

    def _elsewhere(self, top_level: str) -> list[str]:
        """Return the locations of a user's package or module on `sys.path`, or of an editable install."""
        if top_level not in self._folders:
            self._folders[top_level] = []
            if top_level.isidentifier() and top_level not in sys.stdlib_module_names:
                editable: list[Any] = [finder for finder in sys.meta_path if "editable" in repr(finder).lower()]
                specs = (finder.find_spec(top_level, None) for finder in (PathFinder, *editable))
                if spec := next(filter(None, specs), None):
                    stems = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
                    self._folders[top_level] = [stem for stem in stems if not is_installed(f"{stem}/")]
        return self._folders[top_level]

    def _module(self, name: str, paths: Sequence[str]) -> Module | None:
        for path in filter(None, paths):
            if (source := self.read(path)) is not None:
                return Module(name, path, source)
        return None

    def describe(self, modules: Mapping[str, Module], roots: Iterable[str]) -> Code:
        """The record of these modules."""
        files = {
            name: SourceFile(path=module.path, sha256=text_digest(module.source), by_path=self.by_name(name) != module)
            for name, module in sorted(modules.items())
        }
        archive = archive_name({module.path: module.source for module in modules.values()}) if modules else None
        return Code(modules=files, roots=sorted(set(roots)), archive=archive)


def _search_folder(name: str, path: str) -> str:
    """Return the `sys.path` entry under which the file has this import name. For a script, that is its folder."""
    depth = 0 if "/" in name else name.count(".") + path.endswith("/__init__.py")
    parents = Path(path).parents
    return str(parents[min(depth, len(parents) - 1)])


def script_name(path: str) -> str:
    """Return the name that a script has in place of an import name."""
    return path if "/" in path else f"./{path}"


def archive_name(texts: Mapping[str, bytes]) -> str:
    digests = {path: text_digest(text) for path, text in texts.items()}
    return text_digest(repr(sorted(digests.items())))[:16]
