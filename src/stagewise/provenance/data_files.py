"""Digests of the data that a job reads: files, folders, the matches of a pattern, and the names in a folder."""

import glob
import heapq
import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from stagewise import secret_values
from stagewise.file_digests import cached_digest, cached_digests, text_digest
from stagewise.provenance.watching import can_be_input, is_within, matches

PATTERN = "glob:"
LISTING = "list:"
CACHED = "cached:"  # a file that the user's code wrote before an edit, and read after it
"""The prefixes of data names that are not plain paths."""
MISSING = "missing"
MIXED = "changed while it was in use"
"""A placeholder digest that matches no real one."""
ANY = ""
"""The placeholder digest of a file that the code keeps rewriting."""

MAX_FILES = 20_000
MAX_GIGABYTES = 4
SAMPLED_FILES = 200

_MAX_SEARCHES = 256
_LISTED_FILES = 50
_BLOCK = 1 << 16
_NOT_DATA = (".py", ".pyc", ".ipynb", ".lock", "lock.mdb", "-wal", "-shm", "-journal", "~")
LOG_SUFFIXES = (".log", ".out", ".err")  # logs, which pile up in the project's root


class OwnFiles:
    """The files that the user's code has written, each with its digest when the job ended."""

    def __init__(self, left: Mapping[str, str], others: "OwnFiles | None" = None) -> None:
        self.left = dict(left)
        self.others = others

    def holds(self, path: str) -> bool:
        """Whether the user's code wrote the file, and nothing else has changed it since."""
        if self.others and self.others.holds(path):
            return True
        if path not in self.left:
            return False
        left = self.left[path]
        return left == ANY or state_of_own_file(path, by_size=left.isdigit()) in (left, MISSING)


def state_of_own_file(path: str, *, by_size: bool) -> str:
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return MISSING
        return str(status.st_size) if by_size else f"sha256:{cached_digest(path)}"
    except OSError:
        return MISSING


def path_of(name: str) -> str:
    return name.removeprefix(PATTERN).removeprefix(LISTING).removeprefix(CACHED)


def covers(name: str, other: str) -> bool:
    """Whether the digest of the folder or pattern `name` already includes `other`."""
    path = path_of(other)
    if name == other or name.startswith(LISTING) or other.startswith(CACHED) or path.endswith(_NOT_DATA):
        return False
    if name.startswith(PATTERN):
        return path == other and "/." not in f"/{path}" and _matches_by_level(path, path_of(name))
    return is_within(path, [name]) and "/." not in path[len(name) :]


def fewest_names(names: set[str], folders: set[str]) -> set[str]:
    """Drop the names that another one covers. Hundreds of listings, as from `os.walk`, collapse into their folder."""
    searched: dict[str, list[str]] = defaultdict(list)
    for folder in (_folder_of(name) for name in names if name.startswith((LISTING, PATTERN))):
        searched["/".join(folder.split("/")[: 3 if folder.startswith("/") else 1])].append(folder)
    folders = folders | {
        os.path.commonpath(many) for top, many in searched.items() if top and len(many) > _MAX_SEARCHES
    }
    wide: dict[str, list[str]] = defaultdict(list)
    for name in (*folders, *(name for name in names if name.startswith(PATTERN))):
        wide[_folder_of(name)].append(name)

    def is_covered(name: str) -> bool:
        parts = path_of(name).split("/")
        above = ("/".join(parts[:length]) for length in range(len(parts) + 1))
        return any(covers(other, name) for folder in above for other in wide.get(folder, ()))

    return {name for name in names | folders if not is_covered(name)}


def _folder_of(name: str) -> str:
    """Return the name's path; for a pattern, the folder before its first wildcard."""
    is_pattern = name.startswith(PATTERN)
    return os.path.dirname(re.split(r"[*?[]", path_of(name))[0]) if is_pattern else path_of(name)


def _matches_by_level(path: str, pattern: str) -> bool:
    return matches(path, pattern) and ("**" in pattern or path.count("/") == pattern.count("/"))


class DataFiles:
    """Hashes data on disk. Files in the `results` folders are not data."""

    def __init__(self, own: OwnFiles, results: Collection[str]) -> None:
        self.own = own
        self.results = results

    def contents(self, name: str, untracked: Collection[str]) -> dict[str, str]:
        """Map each file's path to `size:digest`. In a large folder, only a sample of the files gets a digest."""
        if name.startswith(LISTING):
            return dict.fromkeys(self._listing(path_of(name), untracked), "")
        if name.startswith(CACHED):
            return DataFiles(OwnFiles({}), self.results).contents(path_of(name), untracked)
        files = dict(sorted(self._files(name, untracked)))
        sizes = {path: f"{status.st_size}:" for path, status in files.items()}
        is_one_file = list(files) == [name]
        if is_one_file and os.path.basename(name).startswith(".env"):
            return {name: _without_secrets(name)}
        total = sum(status.st_size for status in files.values())
        if is_one_file or (len(files) <= MAX_FILES and total <= MAX_GIGABYTES * 10**9):
            readable = [path for path in files if os.access(path, os.R_OK)]
            with suppress(FileNotFoundError):  # the folder is being changed, which the sizes will show
                return sizes | {path: sizes[path] + one for path, one in cached_digests(Path(), readable).items()}
        sample = heapq.nsmallest(SAMPLED_FILES, files, key=lambda path: zlib.crc32(os.fsencode(path)))
        return sizes | {path: sizes[path] + _sampled(path, files[path].st_size) for path in sample}

    def _is_data(self, path: str, untracked: Collection[str]) -> bool:
        return not (path in self.results or path in untracked or self.own.holds(path))

    def _listing(self, folder: str, untracked: Collection[str]) -> list[str]:
        try:
            names = sorted(os.listdir(folder))
        except OSError:
            return []
        left_out = (*_NOT_DATA, "__pycache__", *(LOG_SUFFIXES if folder == "." else ()))
        paths = [os.path.normpath(f"{folder}/{name}") for name in names if not name.startswith(".")]
        return [path for path in paths if not path.endswith(left_out) and self._is_data(path, untracked)]

    def _files(self, name: str, untracked: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
        is_pattern, project = name.startswith(PATTERN), os.getcwd()
        paths: Iterable[str] = [name]
        if is_pattern:
            skipped = [*self.results, *untracked]
            found = glob.iglob(path_of(name), recursive=True)
            paths = (path for path in found if not path.endswith(_NOT_DATA) and not is_within(path, skipped))
        for path in paths:
            with suppress(OSError):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode) and not self.own.holds(path) and "site-packages" not in path:
                    yield path, status
                elif stat.S_ISDIR(status.st_mode) and not is_pattern and can_be_input(path, project):
                    yield from self._walk(path, untracked, {(status.st_dev, status.st_ino)})

    def _walk(
        self, folder: str, untracked: Collection[str], above: set[tuple[int, int]]
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the data files under a folder, following symlinks except those that form a cycle."""
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name[0] == "." or entry.name.endswith(_NOT_DATA) or not self._is_data(entry.path, untracked):
                    continue
                try:
                    status = entry.stat()
                    if stat.S_ISREG(status.st_mode):
                        yield entry.path, status
                    elif entry.is_dir() and entry.name != "__pycache__":
                        identity = status.st_dev, status.st_ino
                        if identity not in above:
                            yield from self._walk(entry.path, untracked, above | {identity})
                except OSError:  # a broken link, or an unreadable folder
                    continue


def digest_of(contents: Mapping[str, str]) -> str:
    """Return one digest of all `contents`. An empty folder is treated as missing."""
    return text_digest("\0".join(map("\0".join, contents.items())))[:16] if contents else MISSING


def by_file(name: str, contents: Mapping[str, str]) -> dict[str, str]:
    """Return a short digest for each file of a small folder or pattern, so that a message can name what changed."""
    is_useful = len(contents) <= _LISTED_FILES and list(contents) != [path_of(name)]
    return {path: text_digest(one)[:8] for path, one in contents.items()} if is_useful else {}


def have_same_files(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether two results of `contents` agree. They may have sampled different files."""
    return before.keys() == now.keys() and all(
        now[path].startswith(one) or one.startswith(now[path]) for path, one in before.items()
    )


def _sampled(path: str, size: int) -> str:
    """A digest of the file's start, middle and end."""
    blocks = []
    with suppress(OSError), open(path, "rb") as file:
        for position in sorted({0, max(0, size - _BLOCK) // 2, max(0, size - _BLOCK)}):
            file.seek(position)
            blocks.append(file.read(_BLOCK))
    return text_digest(b"".join(blocks))


def _without_secrets(path: str) -> str:
    """Return the digest of a .env file without its secrets, so that rotating one is not an edit."""
    with suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape") as file:
        lines = [line for line in file if not secret_values.is_secret_name(re.split("[=:]", line)[0])]
        return text_digest(secret_values.public_urls("".join(lines)))
    return MISSING
