"""Ends the processes that a task has started when the task ends, however that happens."""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from stagewise.errors import some_of

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for a process that is about to finish, such as the gzip of `> >(gzip > file)`
_POLL_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans(adopts: bool) -> None:
    """Become the parent of each descendant whose own parent ends, even if it has left the process group."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopts), 0, 0, 0)


def _running_descendants(spared: Collection[psutil.Process] = ()) -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            # Python's tracker of shared memory ends by itself, after it has cleaned up.
            if child not in spared and "resource_tracker" not in " ".join(child.cmdline()):
                found += [
                    one for one in (child, *child.children(recursive=True)) if one.status() != psutil.STATUS_ZOMBIE
                ]
    return found


def _kill(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def ending_new_processes() -> Iterator[None]:
    """Context that kills, on exit, every process that was started inside it."""
    spared = psutil.Process().children()
    _adopt_orphans(True)
    try:
        yield
        deadline = time.monotonic() + _GRACE_SECONDS
        while (left := _running_descendants(spared)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if left:
            log.info("Ending the processes that the task has left running: %s.", some_of(one.pid for one in left))
    finally:
        _kill(_running_descendants(spared))
        _adopt_orphans(False)


def continue_under_supervisor() -> None:
    """Fork twice, and return only in the innermost process.

    The middle process survives a SIGKILL of the other two or their group, and then kills all remaining descendants.
    """
    from_job, to_supervisor = os.pipe()
    if supervisor := os.fork():
        os.close(from_job)
        _exit_like(supervisor)
    os.close(to_supervisor)
    _adopt_orphans(True)
    if task := os.fork():
        os.setpgid(0, 0)
        _supervise(task, from_job)
    os.close(from_job)


def _pass_on_stop_signals(child: int) -> None:
    def pass_on(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal also sends it to the task


def _exit_like(child: int) -> NoReturn:
    _pass_on_stop_signals(child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def _supervise(task: int, from_job: int) -> NoReturn:
    def kill_without_job() -> None:
        os.read(from_job, 1)
        _kill(_running_descendants())

    _pass_on_stop_signals(task)
    threading.Thread(target=kill_without_job, daemon=True).start()
    while (ended := os.wait())[0] != task:
        pass
    for _ in range(round(_GRACE_SECONDS / _POLL_SECONDS)):  # a process may start another just before it is killed
        if not (left := _running_descendants()):
            break
        _kill(left)
        time.sleep(_POLL_SECONDS)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)
