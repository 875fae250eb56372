"""Writes the starter project of `stagewise init`."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.workflow.files import ROOT

_TEMPLATE = Path(__file__).with_name("template")


def _texts(sources: Mapping[str, Path]) -> dict[str, str]:
    return {name: source.read_text(encoding="utf-8") for name, source in sources.items()}


def workflow_files() -> dict[str, str]:
    """The texts of the files that any project needs, by their names in it."""
    sources = {
        "Snakefile": _TEMPLATE / "Snakefile",
        "config/schema.json": ROOT / "config/schema.json",
        ".gitignore": _TEMPLATE / "gitignore",
        "profiles/default/config.yaml": ROOT / "profiles/default/config.yaml",
        "slurm/config.yaml": ROOT / "slurm/config.yaml",
    }
    return _texts(sources)


def write_files(directory: Path, texts: Mapping[str, str]) -> None:
    """Write the files, or none of them if one already exists. An existing .gitignore is left as it is."""
    taken = [name for name in texts if os.path.lexists(directory / name)]
    if in_the_way := [name for name in taken if name != ".gitignore"]:
        raise StagewiseError(
            f"{directory} already holds {', '.join(in_the_way)}. Nothing was written; choose another folder."
        )
    try:
        for name in texts.keys() - taken:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(texts[name], encoding="utf-8")
    except OSError as error:
        raise StagewiseError(f"{error.filename} could not be written: {error.strerror}.") from None


def write_project(directory: Path) -> str:
    """Write the starter project, and return the message for the user."""
    sources = {
        "config/config.yaml": _TEMPLATE / "config.yaml",
        "models.py": _TEMPLATE / "models.py",
        "shapes.py": _TEMPLATE / "shapes.py",
    }
    write_files(directory, {**workflow_files(), **_texts(sources)})
    return f"Wrote a project to {directory}. To train it:\n\n  cd {shlex.quote(str(directory))}\n  snakemake --cores 2"
