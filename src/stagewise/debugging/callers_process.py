"""Makes the caller's process like that of a job for a while, and gives it back as it was."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import psutil

from stagewise.imports import importing_from_working_directory
from stagewise.store import provenance
from stagewise.terminal import LabelFormatter, log

_imported_for_stages: dict[str, str] = {}  # the user's files that only earlier calls have imported, with their digests


class _LineHandler(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self.write = write

    def emit(self, record: logging.LogRecord) -> None:
        self.write(f"{self.format(record)}\n")


@contextmanager
def logging_to(write: Callable[[str], object], label: str) -> Iterator[None]:
    """In here, the library's log goes to `write`, line by line."""
    handlers, propagates, level = log.handlers, log.propagate, log.level
    handler = _LineHandler(write)
    handler.setFormatter(LabelFormatter(label))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagates
        log.setLevel(level)


@contextmanager
def like_a_job(threads: int) -> Iterator[None]:
    """In here, torch has its defaults and a job's threads, and the user's modules are those on the disk."""
    import torch

    environment, own_threads, dtype = dict(os.environ), torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with chdir(Path.cwd()), importing_from_working_directory(), _current_modules(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(own_threads)
        torch.set_default_dtype(dtype)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def _current_modules() -> Iterator[None]:
    """What an earlier call has imported is imported again after an edit. The caller's own imports are left alone."""
    if provenance.changed_modules(_imported_for_stages):
        _forget({Path(file).resolve() for file in _imported_for_stages})
        _imported_for_stages.clear()
    importlib.invalidate_caches()
    before = provenance.user_modules()
    started = psutil.Process().create_time()
    if edited := [file for file in before if file not in _imported_for_stages and Path(file).stat().st_mtime > started]:
        log.warning(
            "%s was edited while Python ran. If you had imported it by then, its old code trains: restart Python.",
            ", ".join(edited),
        )
    try:
        yield
    finally:
        imported = {file: digest for file, digest in provenance.user_modules().items() if file not in before}
        _imported_for_stages.update(imported)


def _forget(files: set[Path]) -> None:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).resolve() in files:
            del sys.modules[name]
