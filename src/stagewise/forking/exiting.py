"""Ends a fork as Python would, but leaves the libraries standing: taking them apart is a second of each job."""

import atexit
import ctypes
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import NoReturn

from stagewise.provenance.watching import is_installed


def call_and_exit(function: Callable[[], int | None], libraries: Container[str]) -> NoReturn:
    """`libraries` has the names of the modules that the server has imported."""
    try:
        status = function() or 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        _finalize(libraries)
    finally:
        os._exit(status)


def _finalize(libraries: Container[str]) -> None:
    """Wait for threads, call the exit handlers, and let go of the user's objects, which closes their files."""
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    gc.collect()
    later = [sys.modules[name] for name in list(sys.modules) if name not in libraries]
    for variables in reversed([getattr(module, "__dict__", {}) for module in later]):
        if _is_of_users_module(variables):
            for key in reversed([key for key in variables if not key.startswith("__")]):
                variables[key] = None
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _is_of_users_module(variables: Mapping[str, object]) -> bool:
    file, name = variables.get("__file__"), str(variables.get("__name__"))
    return isinstance(file, str) and not is_installed(file) and not name.startswith(("stagewise", "torch", "__main__"))
