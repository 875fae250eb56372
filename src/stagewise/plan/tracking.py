"""Hashes the files that `track` lists, each only once for as long as it stays untouched."""

import glob
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stagewise.plan.fingerprints import digest

_CACHE = Path(".snakemake/stagewise/hashes.json")
_SMALL_BYTES = 1 << 20  # hashing these again is cheap, and safe where timestamps are coarse


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Tracker:
    def __init__(self) -> None:
        self.known: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            self.known = json.loads(_CACHE.read_text())

    def contents(self, pattern: str) -> list[str]:
        """One digest for each file or folder that a path or a glob names."""
        pattern = str(Path(pattern).expanduser())
        matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        return [self._folder(path) if path.is_dir() else self._file(path) for path in map(Path, matches)]

    def files(self, paths: Sequence[Path]) -> str:
        return digest([self._file(path) for path in paths])

    def _folder(self, folder: Path) -> str:
        files = {}
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                files[path.relative_to(folder).as_posix()] = self._file(path)
        return digest(files)

    def _file(self, path: Path) -> str:
        status = path.stat()
        if status.st_size < _SMALL_BYTES:
            return file_digest(path)
        key = str(path.resolve())
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        if self.known.get(key, [None])[0] != stamp:
            self.known[key] = [stamp, file_digest(path)]
            with suppress(OSError):  # without the cache, the file is only hashed again
                _CACHE.parent.mkdir(parents=True, exist_ok=True)
                _CACHE.write_text(json.dumps(self.known))
        return self.known[key][1]
