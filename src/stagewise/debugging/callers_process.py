"""Makes the caller's process like that of a job for a while, and gives it back as it was."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType

import psutil

from stagewise.imports import importing_from_working_directory
from stagewise.provenance.reachability import Module, imported_modules
from stagewise.provenance.sources import Sources
from stagewise.terminal import LabelFormatter, log

_imported_sources: dict[
    str, tuple[object, bytes]
] = {}  # by name, the spec of each module that a call has imported, and its source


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
    """In here, torch has its defaults and a job's threads."""
    import torch

    environment, own_threads, dtype = dict(os.environ), torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with chdir(Path.cwd()), importing_from_working_directory(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(own_threads)
        torch.set_default_dtype(dtype)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def current_modules(sources: Sources, targets: Iterable[str]) -> Iterator[None]:
    """If one of the modules behind the targets was edited after its import, all of them are imported again.

    The caller gets its own imports back afterwards.
    """
    modules = imported_modules(sources.finder({}), targets)
    modules.pop("__main__", None)
    replaced = {}
    if any(_is_stale(module) for module in modules.values() if module.name in sys.modules):
        replaced = {name: sys.modules.pop(name) for name in modules.keys() & sys.modules.keys()}
    present = modules.keys() & sys.modules.keys()
    importlib.invalidate_caches()
    try:
        yield
    finally:
        new = (modules.keys() & sys.modules.keys()) - present
        if all(_is_ours(name, module) for name, module in replaced.items()):
            _imported_sources.update({name: (sys.modules[name].__spec__, modules[name].source) for name in new})
        else:
            for name in new:
                del sys.modules[name]
            sys.modules.update(replaced)


def _is_ours(name: str, module: ModuleType) -> bool:
    """Whether an earlier call has imported it. A reload replaces its spec."""
    return name in _imported_sources and _imported_sources[name][0] is module.__spec__


def _is_stale(module: Module) -> bool:
    imported = sys.modules[module.name]
    if Path(getattr(imported, "__file__", None) or "").resolve() != Path(module.path).resolve():
        return not _has_source(imported, module.source)
    if _is_ours(module.name, imported):
        return _imported_sources[module.name][1] != module.source
    return Path(module.path).stat().st_ctime > psutil.Process().create_time()


def _has_source(imported: ModuleType, source: bytes) -> bool:
    """For a module of the same name from elsewhere, as after a change of the working directory."""
    file = Path(getattr(imported, "__file__", None) or "")
    return file.is_file() and file.read_bytes() == source
