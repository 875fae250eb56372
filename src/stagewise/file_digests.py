"""File digests, and a cache for values that are slow to compute from unchanged files."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

_CACHE = ".snakemake/stagewise/cache"
_SMALL_BYTES = 1 << 20  # hashing such a file again is as quick as looking it up
_QUICK_BYTES = 1 << 26
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems


def text_digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape") if isinstance(text, str) else text).hexdigest()


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(key: str, compute: Callable[[], str]) -> str:
    """Return `compute()`, cached on disk under `key` for all of the project's processes."""
    path = Path(_CACHE, text_digest(key)[:32])
    with suppress(OSError):
        if known := path.read_text(encoding="utf-8"):
            return known
    value = compute()
    with suppress(OSError):  # the project may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
        temporary.write_text(value, encoding="utf-8")
        temporary.replace(path)
    return value


def stamp(status: os.stat_result) -> str:
    """Return a string that changes on any write to the file, even one that restores its modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def cached_for_files(purpose: str, files: Mapping[str, os.stat_result], compute: Callable[[], str]) -> str:
    """Return `compute()`, which reads these files, cached until one of them is touched."""
    size = sum(status.st_size for status in files.values())
    newest = max((status.st_ctime for status in files.values()), default=0)
    could_change_unseen = time.time() - newest < _CLOCK_TICK_SECONDS and size < _QUICK_BYTES
    if could_change_unseen or (len(files) <= 1 and size < _SMALL_BYTES):
        return compute()
    return cached("\n".join([purpose, *(f"{name} {stamp(status)}" for name, status in files.items())]), compute)


def cached_digest(path: str | Path) -> str:
    return cached_for_files("sha256", {"": Path(path).stat()}, lambda: file_digest(path))


def cached_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the digests of these files in the folder, by name. Raise OSError if one is missing."""
    files = {name: os.stat(f"{folder}/{name}") for name in names}  # noqa: PTH116 (pathlib would take most of the time)

    def compute() -> str:
        return json.dumps({name: cached_digest(folder / name) for name in files})

    digests: dict[str, str] = json.loads(cached_for_files("each sha256", files, compute))
    return digests
