"""Python's hash seed, which decides the order of a set of strings, and so often the numbers of a dataset's labels.

Python fixes it when it starts, so a process that needs another one starts itself again.
"""

import os
import sys

VARIABLE = "PYTHONHASHSEED"


def default() -> str:
    """For a stage that has none recorded."""
    asked = os.environ.get(VARIABLE, "")
    return asked if asked.isdigit() else "0"


def current() -> str | None:
    """What this process was started with, whatever it has since put into `os.environ`. None if it is random."""
    import psutil  # which most commands do without

    started_with = psutil.Process().environ().get(VARIABLE, "")
    return started_with if started_with.isdigit() else None


def restart_with(seed: str) -> None:
    """Replace this process by the same command under `seed`. Returns only if it has that seed already."""
    if current() != seed:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, VARIABLE: seed})
