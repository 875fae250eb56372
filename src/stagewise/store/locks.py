"""One writer for each stage. The kernel releases the lock when its holder dies.

A holder takes two locks. On GPFS, `flock` works only within one machine, and fcntl's lock across machines; but only
Linux has an inheritable fcntl lock. They use two files, because NFS implements one with the other.
"""

import errno
import fcntl
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from stagewise.errors import StagewiseError

Descriptors = tuple[int, ...]
"""The file descriptors of a held lock. Child processes that inherit them hold the lock too."""

_POLL_SECONDS = 0.5
_TAKEN = (errno.EAGAIN, errno.EACCES)


def _flock(descriptor: int, exclusive: bool) -> None:
    fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _fcntl_lock(descriptor: int, exclusive: bool) -> None:
    """Take Linux's OFD lock on the whole file. Like `flock`, it belongs to the descriptor and not to the process."""
    if hasattr(fcntl, "F_OFD_SETLK"):
        kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))


def _parts(path: Path) -> list[tuple[Path, Callable[[int, bool], None]]]:
    return [(path, _flock), (path.with_name(f"{path.name}.fcntl"), _fcntl_lock)]


@contextmanager
def hold(path: Path, while_waiting: Callable[[str], None]) -> Iterator[Descriptors]:
    """Hold the lock. While it is taken, `while_waiting` is polled with a description of the holder, and may raise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as closing:
        descriptors: list[int] = []
        for file, lock in _parts(path):
            descriptors.append(os.open(file, os.O_RDWR | os.O_CREAT, 0o666))
            closing.callback(os.close, descriptors[-1])
            while not _try_lock(lock, descriptors[-1], file):
                while_waiting(os.pread(descriptors[0], 1000, 0).decode(errors="replace").strip() or "another process")
                time.sleep(_POLL_SECONDS)
        with suppress(OSError):  # a full disk is reported where it matters
            os.ftruncate(descriptors[0], 0)
            os.pwrite(descriptors[0], _describe_this_process().encode(), 0)
            os.fsync(descriptors[0])
        yield tuple(descriptors)


class Taken(Exception):
    """Another process holds the lock."""


def hold_if_free(path: Path) -> AbstractContextManager[Descriptors]:
    """Like `hold`, but raise Taken instead of waiting."""

    def refuse(holder: str) -> None:
        raise Taken

    return hold(path, refuse)


def is_held(path: Path) -> bool:
    for file, lock in _parts(path):
        with suppress(OSError), file.open("rb") as opened:
            try:
                lock(opened.fileno(), False)
            except OSError as error:
                if error.errno in _TAKEN:
                    return True
    return False


def _try_lock(lock: Callable[[int, bool], None], descriptor: int, path: Path) -> bool:
    try:
        lock(descriptor, True)
    except OSError as error:
        if error.errno in _TAKEN:
            return False
        raise StagewiseError(
            f"{path} cannot be locked: {error.strerror}. Results need a file system with locks; "
            "on Lustre, that is the mount option flock."
        ) from None
    return True


def _describe_this_process() -> str:
    job = f" (Slurm job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} on {socket.gethostname()}{job}, since {time.strftime('%Y-%m-%d %H:%M:%S')}\n"
