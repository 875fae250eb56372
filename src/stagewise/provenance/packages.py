"""The versions of the installed packages that a process has imported, and the project's Git commit."""

import functools
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stagewise.provenance.watching import unwatched

_CORE = {"stagewise", "torch", "lightning", "numpy", "torchmetrics", "torchdata", "safetensors"}


def imported_packages() -> dict[str, str]:
    return _packages_with({name.partition(".")[0] for name in list(sys.modules)})


def core_packages() -> dict[str, str]:
    """Return the versions of the packages that all training uses, whether imported here or not."""
    return {name: version for name, version in _packages_with(_CORE).items() if name in (*_CORE, "python")}


def _packages_with(imported: set[str]) -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    with unwatched():
        for folder in filter(None, sys.path):
            for info in sorted(Path(folder).glob("*.*-info")):
                with suppress(OSError):
                    name, version, modules = _distribution(info, info.stat().st_mtime_ns)
                    if name and not imported.isdisjoint(modules):
                        versions.setdefault(name, version)
    return dict(sorted(versions.items()))


@functools.cache
def _distribution(info: Path, modified: int) -> tuple[str, str, set[str]]:
    """Return a distribution's name, version and top-level modules. `modified` is only part of the cache key."""
    distribution = metadata.PathDistribution(info)
    header = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition("\n\n")[0]
    fields = dict(line.partition(": ")[::2] for line in reversed(header.splitlines()))
    name = fields.get("Name", "").lower()
    listed = (distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or "").splitlines()
    modules = {line.partition("/")[0].partition(",")[0].partition(".")[0] for line in listed} - {"__pycache__", ""}
    return name, fields.get("Version", ""), modules | {name.replace("-", "_")}


def commit() -> str | None:
    """Return the project's Git commit, ending in -dirty if tracked files have uncommitted edits."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    return None
