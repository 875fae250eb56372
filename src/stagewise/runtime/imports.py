"""Imports that a job needs: the large libraries, and the user's own modules."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Context for a new process's imports, which create millions of long-lived objects that gc need not scan."""
    imported = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > imported:  # freezing also keeps any model that is alive now from being collected
            gc.freeze()
        gc.enable()


@contextmanager
def importing_from_working_directory() -> Iterator[None]:
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        yield
    finally:
        sys.path.remove(here)
