"""Python's hash seed, which determines the order of a set of strings, and so often a dataset's label ids.

Python fixes the seed at startup, so a process that needs a different one restarts itself.
"""

import os
import sys

VARIABLE = "PYTHONHASHSEED"


def default() -> str:
    """Return the seed for a stage that has none recorded."""
    asked = os.environ.get(VARIABLE, "")
    return asked if asked.isdigit() else "0"


def current() -> str | None:
    """Return the seed that this process started with, ignoring changes to `os.environ`; None if it is random."""
    import psutil  # imported late, as most commands do not need it

    started_with = psutil.Process().environ().get(VARIABLE, "")
    return started_with if started_with.isdigit() else None


def restart_with(seed: str) -> None:
    """Re-execute this process with the hash seed `seed`. Return only if it already has that seed."""
    if current() != seed:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, VARIABLE: seed})
