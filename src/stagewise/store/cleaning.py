"""Finds and removes what no config, no link and no job needs any more."""

import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Plan
from stagewise.runtime import slurm
from stagewise.store import locks, submissions
from stagewise.store.folders import StageFolder, Store
from stagewise.store.job_groups import JobGroup
from stagewise.store.migrations import format_1
from stagewise.store.plans import load_plan, plans_in_use

_SNAPSHOT_SECONDS = 24 * 60 * 60  # a younger one may be that of a run which is just starting


@dataclass(frozen=True)
class Leftover:
    """A file or folder that can be removed."""

    path: Path
    what: str  # for the user
    lock: Path | None = None  # to hold while it is removed


def _linked_paths(store: Store) -> set[Path]:
    """Return the target of every link under the root, and the targets' parent folders."""
    targets = set()
    for parent, folders, files in os.walk(store.root):
        folders[:] = [name for name in folders if Path(parent, name) != store.path]
        paths = [Path(parent, name) for name in (*folders, *files)]
        targets |= {path.resolve() for path in paths if path.is_symlink()}
    return targets | {parent for target in targets for parent in target.parents}


def _live_plans(store: Store) -> set[Path]:
    """The plans of a Snakemake that is running, and of jobs that Slurm still holds."""
    plans = set(plans_in_use(store))
    submitted = submissions.all_submissions(store)
    if submitted and shutil.which("squeue"):
        queue = slurm.queue()
        plans |= {Path(submission.plan) for submission in submitted if submission.state_in(queue)}
        templates = (group.template() for group in JobGroup.all_open(store) if group.queued(queue))
        plans |= {Path(template.plan) for template in templates if template}
    return plans


def _with_ancestors(fingerprints: set[str], folders: dict[str, StageFolder]) -> set[str]:
    """These stages, and all stored ones that they were built on."""
    found: set[str] = set()
    waiting = list(fingerprints)
    while waiting:
        fingerprint = waiting.pop()
        if fingerprint in folders and fingerprint not in found:
            found.add(fingerprint)
            waiting += folders[fingerprint].made_from.results
    return found


def _with_descendants(fingerprints: set[str], folders: dict[str, StageFolder]) -> set[str]:
    """These stages, and all stored ones that were built on them."""
    found = set(fingerprints)
    built_on = {name: folder.made_from.results for name, folder in folders.items()} if found else {}
    while added := {name for name in built_on.keys() - found if not found.isdisjoint(built_on[name])}:
        found |= added
    return found


class Needs:
    """The folders that are in use. `plans` are those of the project's configs, and `wanted` names more to keep."""

    def __init__(self, store: Store, plans: Sequence[Plan], wanted: Collection[str]) -> None:
        self.linked = _linked_paths(store)
        self.folders = folders = {folder.fingerprint: folder for folder in store.all_folders()}
        live_plans = [load_plan(path) for path in _live_plans(store)]
        self.stages = [stage for plan in (*live_plans, *plans) for stage in plan.stages]
        self.busy = {result.fingerprint for plan in live_plans for result in plan.results}
        self.busy |= {name for name, folder in folders.items() if locks.is_held(folder.lock)}
        planned = {result.fingerprint for plan in plans for result in plan.results}
        # A choice that is open again may fill its places with stored results.
        undecided = {result.fingerprint for plan in (*live_plans, *plans) if plan.places for result in plan.results}
        planned |= _with_descendants(undecided, folders)
        with_links = {name for name in folders if folders[name].path.resolve() in self.linked}
        self.to_resume_from = _with_steps_to_adopt(plans, folders)
        named = {*self.busy, *planned, *wanted, *with_links, *self.to_resume_from}
        self.names = named | _with_ancestors(named, folders)


def leftovers(store: Store, plans: Sequence[Plan], wanted: Collection[str]) -> list[Leftover]:
    """List what can be removed. The arguments are those of `Needs`."""
    needs = Needs(store, plans, wanted)
    folders, linked, needed = needs.folders, needs.linked, needs.names & needs.folders.keys()
    # A source of `init` or `continue` may be in an old result.
    sources = [Path(found.path).resolve() for stage in needs.stages for found in stage.files.values() if found.path]
    sources += [source for name in needed for source in _local_sources(folders[name])]

    def holds_source(path: Path) -> bool:
        return any(source.is_relative_to(path.resolve()) for source in sources)

    found: list[Leftover] = []
    for name, folder in folders.items():
        if name in needs.busy or holds_source(folder.path):
            continue
        if name in needed:
            found += [] if name in needs.to_resume_from else _resume_checkpoints(folder, linked)
        else:
            found.append(Leftover(folder.path, f"old result{_description(folder.path)}", folder.lock))
    for path in sorted(store.set_aside.glob("*")):
        if path.resolve() not in linked and not holds_source(path):
            found.append(Leftover(path, f"result set aside{_description(path)}"))
    if not needs.busy:
        found += _unused_snapshots(store, {leftover.path for leftover in found})
    return found


def _with_steps_to_adopt(plans: Sequence[Plan], folders: dict[str, StageFolder]) -> set[str]:
    """Return the folders that a lengthened stage may resume from. They are needed until it has its own checkpoint."""
    stages = (stage for plan in plans for stage in plan.trained)
    unstarted = [one for one in stages if one.fingerprint not in folders or not folders[one.fingerprint].has_work()]
    lineages = {lineage for one in unstarted for lineage in (one.lineage, one.uncapped_lineage) if lineage}
    records = {name: folder.record() for name, folder in folders.items()}
    return {name for name, record in records.items() if {record.lineage, record.uncapped_lineage} & lineages}


def _unused_snapshots(store: Store, to_remove: set[Path]) -> Iterator[Leftover]:
    """Yield old plans, and source archives that no remaining record names. Call it only while nothing runs."""
    patterns = ("*/stage.json", "*/kept.json", "*/.*.record", "*/*/.*.record", "*/*/*/.*.record", "*/*/*/.*.kept")
    roots = (store.path, store.set_aside)
    records = [file for root in roots for pattern in patterns for file in root.glob(pattern)]
    records += store.path.glob("written/*-builders.json")
    texts = (file.read_text(errors="replace") for file in records if to_remove.isdisjoint(file.parents))
    named = {name for text in texts for name in re.findall(r'"archive": ?"(\w+)"', text)}
    for file in sorted([*store.archives.glob("*.zip"), *store.plans.glob("*")]):
        if file.stem not in named and time.time() - file.stat().st_mtime > _SNAPSHOT_SECONDS:
            yield Leftover(file, "plan or snapshot of a run that has ended")


def _settings(folder: Path) -> dict[str, object]:
    with suppress(OSError, yaml.YAMLError):
        return dict(yaml.safe_load((folder / "config.yaml").read_bytes()) or {})
    return {}


def _description(folder: Path) -> str:
    settings = _settings(folder)
    name = settings.get("stage") or settings.get("task")
    return f' of "{name}"' if name else ""


def _local_sources(folder: StageFolder) -> list[Path]:
    """The paths that the stage's `init` and `continue` name."""
    settings = _settings(folder.path)
    names = [settings.get("continue")]
    if isinstance(entries := settings.get("init"), list):
        names += [entry["from"] for entry in entries]
    return [Path(name).expanduser().resolve() for name in names if isinstance(name, str)]


def _resume_checkpoints(folder: StageFolder, linked: set[Path]) -> Iterator[Leftover]:
    """Yield a finished stage's checkpoints, except its result, its milestones and its best ones."""
    record = folder.record()
    if folder.final_checkpoint():
        kept = {folder.checkpoint_at(step) for step in (record.step or 0, *record.kept)}
        checkpoints = sorted(folder.checkpoints.glob("step-*"))
        unneeded = [path for path in checkpoints if path not in kept and path.resolve() not in linked]
        only_result_stays = set(checkpoints) <= {folder.checkpoint_at(record.step or 0), *unneeded}
        if only_result_stays and folder.frozen_weights.exists():
            unneeded.append(folder.frozen_weights)
        for path in unneeded:
            yield Leftover(path, f"resume checkpoint{_description(folder.path)}, which is finished", folder.lock)


def sizes(found: list[Leftover]) -> list[int]:
    """Return the bytes that removing each one frees. A hard-linked file is freed only with its last link."""
    names_seen: Counter[tuple[int, int]] = Counter()
    freed = []
    for leftover in found:
        size = 0
        paths = leftover.path.rglob("*") if leftover.path.is_dir() else [leftover.path]
        for path in paths:
            status = path.lstat()
            inode = status.st_dev, status.st_ino
            names_seen[inode] += 1
            if names_seen[inode] == status.st_nlink and not path.is_dir():
                size += status.st_size
        freed.append(size)
    return freed


def remove(store: Store, leftover: Leftover) -> None:
    def refuse(holder: str) -> None:
        raise StagewiseError(f"{leftover.path} is now in use by {holder}, so it was not removed.")

    with locks.hold(leftover.lock or store.lock("clean"), refuse):
        if leftover.path.parent == store.path:
            format_1.save_claim(leftover.path)
        if leftover.path.is_dir():
            # Remove the record last, so that a half-removed folder is listed again.
            for path in sorted(leftover.path.iterdir(), key=lambda path: path.name == "stage.json"):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            leftover.path.rmdir()
        else:
            leftover.path.unlink()
