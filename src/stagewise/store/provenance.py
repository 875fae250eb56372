"""Which code a stage was trained with."""

import functools
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stagewise.file_digests import file_digest

_PACKAGES = ("stagewise", "torch", "lightning", "numpy", "torchmetrics", "torchdata", "safetensors")
_NOT_THE_USERS = ("stagewise", "torch", "__main__")  # torch imports what its compiler writes
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def user_modules() -> dict[str, str]:
    """The imported source files that are no part of Python or of an installed package, with their digests."""
    here = Path.cwd()
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or is_installed(file) or name.partition(".")[0] in _NOT_THE_USERS:
            continue
        path = Path(os.path.abspath(file))  # noqa: PTH100 (Path.resolve would follow links)
        is_generated = not path.is_relative_to(here) and (name.startswith("_") or path.suffix != ".py")
        if path.is_file() and not is_generated:
            # Code in or beside the project moves with it.
            key = os.path.relpath(path) if path.is_relative_to(here.parent) else str(path)
            modules[key] = file_digest(path)
    return dict(sorted(modules.items()))


@functools.cache
def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_STANDARD_LIBRARY)


def changed_modules(recorded: Mapping[str, str]) -> list[str]:
    return [name for name, known in recorded.items() if not Path(name).is_file() or file_digest(Path(name)) != known]


def commit() -> str | None:
    """The project's Git commit, if it has one."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    return None


@functools.cache
def packages() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
