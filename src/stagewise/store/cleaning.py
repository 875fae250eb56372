"""What could be removed from the results, because no link and no job needs it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from stagewise import slurm
from stagewise.errors import StagewiseError
from stagewise.store import locks, submissions
from stagewise.store.folders import RESULTS, STORE, StageFolder
from stagewise.store.plans import is_in_use, load_plan


@dataclass(frozen=True)
class Leftover:
    path: Path
    what: str
    lock: Path | None = None


def _linked() -> set[Path]:
    targets = set()
    for parent, folders, files in os.walk(RESULTS):
        folders[:] = [name for name in folders if Path(parent, name) != STORE]
        targets |= {path.resolve() for name in (*folders, *files) if (path := Path(parent, name)).is_symlink()}
    return targets | {parent for target in targets for parent in target.parents}


def _live_plans() -> set[Path]:
    """Those of a Snakemake that is running, and of jobs that Slurm still holds."""
    plans = {path for path in (STORE / "plans").glob("*.yaml") if is_in_use(path)}
    if (submitted := submissions.all_submissions()) and shutil.which("squeue"):
        queue = slurm.queue()
        plans |= {Path(submission.plan) for submission in submitted if submission.state_in(queue)}
    return plans


def leftovers() -> list[Leftover]:
    linked, folders = _linked(), {folder.fingerprint: folder for folder in StageFolder.all()}
    stages = [stage for path in _live_plans() for stage in load_plan(path).stages]
    busy = {stage.fingerprint for stage in stages} | {name for name, own in folders.items() if locks.is_held(own.lock)}
    # A source of init or continue may lie in an old result.
    sources = [Path(found.path).resolve() for stage in stages for found in stage.files.values() if found.path]
    needed = [name for name, folder in folders.items() if name in busy or folder.path.resolve() in linked]
    for name in needed:  # grows on the way
        needed += [parent for parent in folders[name].record().built_on if parent in folders and parent not in needed]
        sources += _local_sources(folders[name])
    found = []
    for name, folder in folders.items():
        if any(source.is_relative_to(folder.path.resolve()) for source in sources) or name in busy:
            continue
        if name not in needed:
            found.append(Leftover(folder.path, f"old result{_description(folder.path)}", folder.lock))
        else:
            found += _resume_checkpoints(folder, linked)
    for path in sorted((STORE / "set-aside").glob("*")):
        if path.resolve() not in linked and not any(source.is_relative_to(path.resolve()) for source in sources):
            found.append(Leftover(path, f"result set aside{_description(path)}"))
    return found


def _settings(folder: Path) -> dict[str, object]:
    with suppress(OSError, yaml.YAMLError):
        return dict(yaml.safe_load((folder / "config.yaml").read_bytes()) or {})
    return {}


def _description(folder: Path) -> str:
    return f' of "{name}"' if (name := _settings(folder).get("stage")) else ""


def _local_sources(folder: StageFolder) -> list[Path]:
    settings = _settings(folder.path)
    entries = settings.get("init")
    names = [settings.get("continue"), *(entry["from"] for entry in (entries if isinstance(entries, list) else ()))]
    return [Path(name).expanduser().resolve() for name in names if isinstance(name, str)]


def _resume_checkpoints(folder: StageFolder, linked: set[Path]) -> Iterator[Leftover]:
    record = folder.record()
    if folder.final_checkpoint():
        kept = {folder.checkpoint_at(step) for step in (record.step or 0, *record.kept)}
        for path in sorted(folder.checkpoints.glob("step-*")):
            if path not in kept and path.resolve() not in linked:
                yield Leftover(path, f"resume checkpoint{_description(folder.path)}, which is finished", folder.lock)


def sizes(found: list[Leftover]) -> list[int]:
    """The bytes that removing frees. A file with several names counts once, and only if all of them go."""
    names: dict[tuple[int, int], int] = {}
    freed = []
    for leftover in found:
        freed.append(0)
        for path in leftover.path.rglob("*") if leftover.path.is_dir() else [leftover.path]:
            status = path.lstat()
            key = status.st_dev, status.st_ino
            names[key] = names.get(key, 0) + 1
            freed[-1] += status.st_size * (names[key] == status.st_nlink and not path.is_dir())
    return freed


def remove(leftover: Leftover) -> None:
    def refuse(holder: str) -> None:
        raise StagewiseError(f"{leftover.path} has come into use by {holder}, and stays.")

    with locks.hold(leftover.lock or STORE / "locks" / "clean", refuse):
        if leftover.path.parent == STORE:  # a release that wrote no claims may have left this one
            folder = StageFolder(leftover.path.name)
            folder.rely_on(folder.relied_on())
        if leftover.path.is_dir():
            # The record goes last, so that a folder which is half removed is listed again.
            for path in sorted(leftover.path.iterdir(), key=lambda path: path.name == "stage.json"):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            leftover.path.rmdir()
        else:
            leftover.path.unlink()
