"""Which code a stage was trained with."""

import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stagewise.plan.tracking import file_digest

_PACKAGES = ("stagewise", "torch", "lightning", "numpy", "torchmetrics", "torchdata", "safetensors")


def user_modules() -> dict[str, str]:
    """The imported source files under the working directory, apart from installed packages."""
    here = Path.cwd()
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or "-packages" in file or name.partition(".")[0] in ("stagewise", "__main__"):
            continue
        path = Path(file)
        if path.is_relative_to(here) and not path.is_relative_to(sys.base_prefix + "/lib") and path.is_file():
            modules[path.relative_to(here).as_posix()] = file_digest(path)
    return dict(sorted(modules.items()))


def changed_modules(recorded: Mapping[str, str]) -> list[str]:
    return [name for name, known in recorded.items() if not Path(name).is_file() or file_digest(Path(name)) != known]


def commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    return None


def packages() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
