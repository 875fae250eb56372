"""Writes the project that `stagewise init` starts a user with."""

import os
import shlex
import shutil
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.workflow.files import ROOT

_TEMPLATE = Path(__file__).with_name("template")


def write_project(directory: Path) -> str:
    """Returns what to tell the user. Nothing is written if anything would be overwritten."""
    sources = {
        "Snakefile": _TEMPLATE / "Snakefile",
        "config/config.yaml": _TEMPLATE / "config.yaml",
        "config/schema.json": ROOT / "config/schema.json",
        "models.py": _TEMPLATE / "models.py",
        "shapes.py": _TEMPLATE / "shapes.py",
        ".gitignore": _TEMPLATE / "gitignore",
        "profiles/default/config.yaml": ROOT / "profiles/default/config.yaml",
        "slurm/config.yaml": ROOT / "slurm/config.yaml",
    }
    if (directory / ".gitignore").exists():
        del sources[".gitignore"]
    if taken := [name for name in sources if os.path.lexists(directory / name)]:
        raise StagewiseError(
            f"{directory} already holds {', '.join(taken)}. Nothing was written; choose another folder."
        )
    try:
        for name, source in sources.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, directory / name)
    except OSError as error:
        raise StagewiseError(f"{error.filename} could not be written: {error.strerror}.") from None
    return f"Wrote a project to {directory}. To train it:\n\n  cd {shlex.quote(str(directory))}\n  snakemake --cores 2"
