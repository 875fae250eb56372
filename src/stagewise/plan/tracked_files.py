"""Hashes the files that `track` lists. Digests are cached until a file changes."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from stagewise.errors import StagewiseError, some_of
from stagewise.file_digests import cached_digest, text_digest
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.watching import project_path, snapshot_texts, unwatched


def refuse_changed_files(result: Stage | Task, snapshot: Mapping[str, bytes] | None = None) -> None:
    """Raise if the tracked files have changed since planning. A job may start long after that."""
    planned = result.conditions.get("track")
    if not (planned and result.settings.track):
        return
    hasher = FileHasher({path: text for path, text in (snapshot or snapshot_texts()).items() if path.endswith(".py")})
    with suppress(OSError), unwatched():
        if hasher.arrangement(tuple(result.settings.track)) == planned:
            return
    raise StagewiseError(
        f"What `track` lists ({some_of(result.settings.track)}) has changed since this run began, so the result would "
        "not match its fingerprint. Start the run again, with the edit or with the edit undone."
    )


def _matches(pattern: str) -> list[Path]:
    pattern = str(Path(pattern).expanduser())
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return list(map(Path, matches))


def _files_under(folder: Path, *, follow_links: bool) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=follow_links):
        folders[:] = [
            name
            for name in folders
            if name != "__pycache__" and not name.startswith(".") and not _is_link_cycle(Path(parent, name))
        ]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _is_link_cycle(folder: Path) -> bool:
    """Whether the folder is a symlink back to one of its ancestors."""
    return folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents)


class FileHasher:
    """Digests of files. `snapshot` holds the source that a job runs in place of what is on the disk."""

    def __init__(self, snapshot: Mapping[str, bytes] | None = None) -> None:
        self.snapshot = snapshot or {}
        self.seen: dict[Path, str] = {}  # so that one hasher sees one version of each file

    def contents(self, pattern: str) -> list[str]:
        """One digest for each file or folder that a path or a glob names."""
        return [self._folder(path) if path.is_dir() else self._file(path) for path in _matches(pattern)]

    def arrangement(self, patterns: tuple[str, ...]) -> str:
        """Return a digest of the files' names and contents, following links to folders.

        Names are relative to the files' common path, so that moving the project or all of the data changes nothing.
        """
        inside: dict[str, str] = {}
        outside: dict[str, str] = {}
        here = f"{Path.cwd()}{os.sep}"
        matches = [match for pattern in patterns for match in _matches(pattern)]
        for match in matches:
            files = _files_under(match, follow_links=True) if match.is_dir() else [match]
            for path in filter(Path.is_file, files):
                name = os.path.abspath(path)  # noqa: PTH100 (Path.resolve would follow links)
                group = inside if name.startswith(here) else outside
                group[name] = self._file(path)
        return digest([_without_common_path(inside), _without_common_path(outside)])

    def files(self, paths: Sequence[Path]) -> str:
        return digest([self._file(path) for path in paths])

    def _folder(self, folder: Path) -> str:
        files = _files_under(folder, follow_links=False)
        return digest({path.relative_to(folder).as_posix(): self._file(path) for path in files})

    def _file(self, path: Path) -> str:
        if path not in self.seen:
            text = self.snapshot.get(project_path(str(path))) if self.snapshot else None
            self.seen[path] = cached_digest(path) if text is None else text_digest(text)
        return self.seen[path]


def _without_common_path(files: dict[str, str]) -> dict[str, str]:
    common = os.path.commonpath(list(files)) if files else ""
    return {name.removeprefix(common): contents for name, contents in files.items()}
