"""One writer for each stage. The kernel releases the lock when its holder dies."""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagewise.errors import StagewiseError

_POLL_SECONDS = 0.5


@contextmanager
def hold(path: Path, while_waiting: Callable[[str], None]) -> Iterator[int]:
    """Hold the lock, and yield its descriptor: child processes that inherit it hold the lock too.

    `while_waiting` is called again and again with a description of the holder, and may raise.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        while not _try_lock(descriptor, path):
            while_waiting(os.pread(descriptor, 1000, 0).decode(errors="replace").strip() or "another process")
            time.sleep(_POLL_SECONDS)
        with suppress(OSError):  # a full disk is reported where it matters
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, _describe_this_process().encode(), 0)
            os.fsync(descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def _try_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StagewiseError(
            f"{path} cannot be locked: {error.strerror}. Results need a file system with flock; "
            "on Lustre, that is the mount option flock."
        ) from None
    return True


def _describe_this_process() -> str:
    job = f" (Slurm job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} on {socket.gethostname()}{job}, since {time.strftime('%Y-%m-%d %H:%M:%S')}\n"
