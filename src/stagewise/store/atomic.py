"""Atomic writes: a file appears complete or not at all, even after a crash."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stagewise.errors import StagewiseError, how_to_continue

_PARTIAL = ".partial"
LATENCY_SECONDS = 90
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")


def shared_temporary_name(path: Path) -> Path:
    """Return a temporary name that is the same in all of a stage's processes."""
    return path.with_name(f".{path.name}{_PARTIAL}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Context in which an OSError becomes an error message about writing `path`."""
    try:
        yield
    except OSError as error:
        remedy = "Free some space" if error.errno in _NO_SPACE else "Fix that"
        raise StagewiseError(
            f"{path} could not be written: {error.strerror or error}. What was saved before is intact. "
            f"{remedy}, then {how_to_continue()}."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` once it is safely on disk."""
    temporary = temporary_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            sync(temporary)
            temporary.replace(path)
            sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path`, which must be absent or empty."""
    temporary = temporary_name(path.absolute())
    try:
        with writing(path):
            temporary.mkdir(parents=True)
            yield temporary
            temporary.replace(path)
            sync(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def start_syncing(file: BinaryIO, last_bytes: int) -> None:
    """Start flushing the last bytes written, so that little is left for the final sync."""
    if last_bytes >= 1 << 20 and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), file.tell() - last_bytes, last_bytes, os.POSIX_FADV_DONTNEED)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def hard_link(source: Path, path: Path) -> None:
    """Hard-link `source` to `path`, or copy it if the file system has no hard links."""
    with replacing(path) as temporary:
        try:
            temporary.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary)


def hard_link_all(source: Path, path: Path) -> None:
    """Like `hard_link`, for a file or a folder of files."""
    if not source.is_dir():
        hard_link(source, path)
        return
    with new_folder(path) as temporary:
        for file in source.iterdir():
            hard_link(file, temporary / file.name)


def remove(path: Path) -> None:
    """Remove a file or folder if it exists. A folder is renamed first, so a crash cannot leave it half removed."""
    if path.is_dir():
        shutil.rmtree(path.rename(temporary_name(path)))
    else:
        path.unlink(missing_ok=True)


def symlink(link: Path, target: Path) -> None:
    """Make `link` a relative link to `target`."""
    relative = Path(os.path.relpath(target.parent.resolve() / target.name, link.parent.resolve()))
    if link.is_symlink() and link.readlink() == relative:
        return
    if link.exists() and not link.is_symlink():
        raise StagewiseError(f"{link} is in the way of a link to the results. Move it elsewhere.")
    temporary = temporary_name(link)
    with writing(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        temporary.symlink_to(relative)
        temporary.replace(link)


def refresh_listing(folder: Path) -> None:
    """Make an NFS client drop its cached listing of the folder, by opening it."""
    with suppress(OSError):
        os.scandir(folder).close()


def wait_until_visible(path: Path) -> Path:
    """Wait for a file that another machine has written."""
    deadline = time.monotonic() + LATENCY_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise StagewiseError(f"{path} cannot be seen here. All nodes need the project on a shared file system.")
        time.sleep(1)
        refresh_listing(path.parent)
    return path


def remove_partial_files(folder: Path) -> None:
    """Remove the temporary files of killed writers. Only the holder of the folder's lock may call this."""
    for path in folder.glob(f".*{_PARTIAL}"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
