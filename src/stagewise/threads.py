"""How many threads a process computes with, which decides the last bits, and how those wait for work."""

import os
import sys

_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# OpenMP's threads spin for milliseconds by default. Beside a busy process, that starves the thread they wait for.
_SPINS = {"GOMP_SPINCOUNT": "100"}


def waiting() -> dict[str, str]:
    """The variables to set before torch is imported. What the user has said about waiting stays."""
    return {} if "OMP_WAIT_POLICY" in os.environ or _SPINS.keys() & os.environ.keys() else _SPINS


def variables(count: int) -> dict[str, str]:
    """For the environment of a new process."""
    return {**dict.fromkeys(_COUNTS, str(count)), **waiting()}


def resize_pools() -> None:
    """Give the libraries that are imported the threads that the environment asks for."""
    asked, torch = os.environ.get(_COUNTS[0], ""), sys.modules.get("torch")
    if not asked.isdigit() or torch is None:
        return
    import threadpoolctl

    torch.set_num_threads(int(asked))
    threadpoolctl.threadpool_limits(int(asked), user_api="blas")
