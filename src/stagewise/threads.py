"""How many threads a process computes with, which decides the last bits, and how those wait for work."""

import os
import sys

_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# OpenMP's threads spin for milliseconds by default. Beside a busy process, that starves the thread they wait for.
_SPINS = {"GOMP_SPINCOUNT": "10000"}


def variables(count: int) -> dict[str, str]:
    """For the environment of a new process. What the user has said about waiting stays."""
    is_set = "OMP_WAIT_POLICY" in os.environ or _SPINS.keys() & os.environ.keys()
    return {**dict.fromkeys(_COUNTS, str(count)), **({} if is_set else _SPINS)}


def resize_pools() -> None:
    """Give the libraries that are imported the threads that the environment asks for."""
    asked, torch = os.environ.get(_COUNTS[0], ""), sys.modules.get("torch")
    if not asked.isdigit() or torch is None:
        return
    import threadpoolctl

    torch.set_num_threads(int(asked))
    threadpoolctl.threadpool_limits(int(asked), user_api="blas")
