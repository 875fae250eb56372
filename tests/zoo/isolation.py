"""Runs each subject in a fork, which has the libraries imported already, and limits of its own."""

import gc
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import suppress

import psutil

from zoo.outcomes import Outcome

_SECONDS = 300
_MORE_MEMORY = 6 * 2**30  # of address space
_FORK = multiprocessing.get_context("fork")


def isolated(function, folder):
    """The outcome that `function` returns. It works in `folder`, and what it prints goes to log.txt there."""
    folder.mkdir(parents=True)
    receiver, sender = _FORK.Pipe(duplex=False)
    process = _FORK.Process(target=_child, args=(function, folder, sender))
    before = _seconds_of_children()
    process.start()
    sender.close()
    try:
        outcome = receiver.recv() if receiver.poll(_SECONDS) else Outcome("failed", f"it hangs for {_SECONDS} s")
    except EOFError:
        outcome = Outcome("failed", "its process has died")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    outcome.seconds = round(_seconds_of_children() - before, 2)
    return outcome


def _child(function, folder, sender):
    os.setpgid(0, 0)  # so that its ranks end with it
    os.chdir(folder)
    gc.disable()  # it ends soon
    limit = psutil.Process().memory_info().vms + _MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    sys.stdout = sys.stderr = open("log.txt", "a", buffering=1)  # noqa: PTH123, SIM115
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    sender.send(function())


def _seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
