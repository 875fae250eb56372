"""Sets a process's thread count, which affects rounding, and how its idle threads wait.

OpenMP threads spin for milliseconds before they sleep. That is fastest on dedicated cores, but next to a busy process
it starves the thread that they wait for. So a job monitors whether its cores are contended.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_USERS_CHOICE = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_POLL_SECONDS = 0.25
_CROWDED_FRACTION = 0.05  # cores are crowded if a process waits for this fraction of its running time
_CALM_POLLS = 4  # consecutive uncrowded polls before the threads spin again


def variables(count: int) -> dict[str, str]:
    """Return the environment variables that give a new process `count` threads."""
    return dict.fromkeys(_COUNTS, str(count))


def resize_pools() -> None:
    """Set the imported libraries' thread counts to what the environment asks for."""
    asked, torch = os.environ.get(_COUNTS[0], ""), sys.modules.get("torch")
    if not asked.isdigit() or torch is None:
        return
    import threadpoolctl

    torch.set_num_threads(int(asked))
    libraries = threadpoolctl.ThreadpoolController()
    libraries.limit(limits=int(asked), user_api="blas")
    if int(asked) > 1 and sys.platform == "linux" and os.environ.keys().isdisjoint(_USERS_CHOICE):
        for openmp in libraries.select(prefix="libgomp").info():
            _start_watching(openmp["filepath"], os.getpid())


@functools.cache
def _start_watching(library: str, process: int) -> None:
    """Start the monitoring thread. The cache makes this happen once per library and process."""
    threading.Thread(target=_watch, args=[ctypes.CDLL(library)], daemon=True).start()


def _watch(openmp: ctypes.CDLL) -> None:
    looks = crowding()

    def until_calm() -> None:
        while any(next(looks) for _ in range(_CALM_POLLS)):
            pass

    for is_crowded in looks:
        if is_crowded:
            (holder := threading.Thread(target=spin_briefly, args=[openmp, until_calm], daemon=True)).start()
            holder.join()


def spin_briefly(openmp: ctypes.CDLL, wait: Callable[[], object]) -> None:
    """Shorten OpenMP's spinning until this thread ends, which it does after `wait` returns.

    GNU OpenMP reads its settings only when it is loaded. But it spins just 100 times while it has more threads than
    there are cores, so this starts that many. They sleep, and end with this thread.
    """
    does_nothing = ctypes.CDLL(None).getpid
    openmp.GOMP_parallel(does_nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
    wait()


def crowding() -> Iterator[bool]:
    """Yield periodically whether this process's threads had to wait for cores; True if Linux does not report it."""
    before = _thread_times()
    while True:
        time.sleep(_POLL_SECONDS)
        now = _thread_times()
        running, waiting = (sum(now[one][kind] - before[one][kind] for one in now.keys() & before) for kind in (0, 1))
        yield not now or waiting > _CROWDED_FRACTION * max(running, _POLL_SECONDS * 1e9)
        before = now


def _thread_times() -> dict[str, list[int]]:
    """Return, for each thread, the nanoseconds that it has run and that it has waited for a core."""
    times = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended
            times[thread.name] = [int(number) for number in (thread / "schedstat").read_bytes().split()]
    return times
