"""Runs a task, unless it has succeeded already. It is marked as done only when all its files are on disk."""

import json
import logging
import math
import os
import random
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from pathlib import Path

import yaml

from stagewise.config.hub_repositories import using_pins
from stagewise.config.instantiate import build
from stagewise.errors import StagewiseError
from stagewise.file_digests import cached_digests
from stagewise.jobs.shell_commands import run_command, scripts_of_snapshot
from stagewise.jobs.task_processes import ending_new_processes
from stagewise.plan.fingerprints import digest
from stagewise.plan.job_scopes import task_scope
from stagewise.plan.tasks import OUT, Task
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.provenance.recorder import Recorder
from stagewise.provenance.watching import unwatched
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.store.job_context import TaskContext
from stagewise.store.recording import recording, sole_writer, span_so_far
from stagewise.store.records import REVISION, TaskRecord
from stagewise.store.task_folders import LISTED_FILES, TaskFolder, refuse_damaged_inputs
from stagewise.weights.sources.stage_inputs import hash_seed_of

log = logging.getLogger(__name__)

FILE_NAME = "metrics.json"
MAX_METRICS = 1000


def run_task(job: TaskContext) -> None:
    paths = TaskFolder(job.folder)
    with sole_writer(job.folder, job.task):
        if paths.is_whole():
            log.info("Finished already; there is nothing to run.")
        else:
            _attempt(job.folder, job.task)
        paths.write_marker()


def _attempt(folder: StageFolder, task: Task) -> None:
    began = time.monotonic()
    out = _prepare_folder(folder, task)
    task = task.writing_to(str(TaskFolder(folder).out(1).absolute()), str(out.absolute()))
    try:
        refuse_damaged_inputs(folder.store, task.uses)
        with recording(folder.store, task, TaskFolder(folder).marker, task_scope(task)) as recorder:
            returned = _run(folder, task, out, recorder)
            span = span_so_far(recorder, task, is_last=True)
        metrics = collect_metrics(out, returned)
        folder.depend_on(_conditions_of_files_read(task, recorder))
        folder.note(spans=[span], seconds=time.monotonic() - began)
        _finish(folder, out, metrics)
    except Exception as error:
        cause = str(error) if isinstance(error, StagewiseError) else f"{type(error).__name__}: {error}"
        with suppress(StagewiseError):  # the disk may be the cause
            folder.update(state="failed", error=cause)
        raise


def _run(folder: StageFolder, task: Task, out: Path, recorder: Recorder) -> object:
    refuse_changed_files(task)
    with unwatched():
        modules = recorder.scope.reach(recorder.sources).modules.values()
    scripts = {module.path: module.source for module in modules if module.path.endswith(".sh")}
    with (
        scripts_of_snapshot(task.command, scripts) as command,
        ending_new_processes(),
        using_pins(folder.store.pinned_folder),
    ):
        if task.settings.run:
            returned = _call_function(task, out.absolute())
        else:
            returned = None
            run_command(command)
    refuse_changed_files(task)  # the task may have read them at any time
    return returned


def _conditions_of_files_read(task: Task, recorder: Recorder) -> dict[str, str]:
    """Return the conditions of the evaluations and exports that the task read. A shell command may have read all."""
    read = recorder.journal.result_files
    return {name: one for name, one in task.conditions.items() if task.command or name.rpartition("/")[2] in read}


def _prepare_folder(folder: StageFolder, task: Task) -> Path:
    """Remove what earlier attempts left, record this attempt, and return its output folder."""
    paths = TaskFolder(folder)
    if folder.placeholder_mark.exists():  # the remote has only its record
        folder.update(state="waiting", weights=None, task=None)
    elif folder.record().state == "done":
        log.info("Some of its files are missing or damaged. The rest were moved to %s.", folder.set_aside())
    folder.placeholder_mark.unlink(missing_ok=True)
    paths.files.unlink(missing_ok=True)
    folder.remove_derived_files()
    for earlier in folder.path.glob(f"{OUT}*"):
        atomic.remove(earlier)
    out = paths.out(folder.record().attempts + 1)
    with atomic.writing(out):
        out.mkdir(parents=True)
    folder.note(conditions=task.certain_conditions, results=folder.store.digests(task.built_on))
    folder.update(
        revision=REVISION,
        state="running",
        error=None,
        attempts=folder.record().attempts + 1,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        hash_seed=hash_seed_of(folder.store, task),
    )
    settings = {"task": task.name, **task.settings.model_dump(exclude_defaults=True)}
    atomic.write_text(folder.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    return out


def _call_function(task: Task, out: Path) -> object:
    assert task.settings.run is not None
    with chdir(Path.cwd()):  # the function may change it
        try:
            function = build({**task.settings.run, "_partial_": True})
            _seed_generators()
            return function(out=out)
        except SystemExit as exit_request:  # a script's main function may end with sys.exit
            if exit_request.code not in (0, None):
                raise StagewiseError(f"The function exited with {exit_request.code!r}.") from None
            return None


def _seed_generators() -> None:
    """Seed `random`, and NumPy and torch if they are imported, so that every attempt draws the same numbers."""
    random.seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def _finish(folder: StageFolder, out: Path, metrics: dict[str, float | None]) -> None:
    paths = TaskFolder(folder)
    entries = sorted(out.rglob("*"))
    digests = cached_digests(out, [path.relative_to(out).as_posix() for path in entries if path.is_file()])
    with atomic.writing(out):
        for path in (*entries, out):
            if not path.is_symlink() and (path.is_file() or path.is_dir()):
                atomic.sync(path)
    record = TaskRecord(files=list(digests)[:LISTED_FILES], metrics=metrics)
    atomic.write_text(paths.listing, json.dumps(list(digests)))
    atomic.symlink(paths.files, out)
    folder.update(state="done", weights=digest(digests), task=record)
    log.info("Finished, with %d file(s).", len(digests))


def collect_metrics(out: Path, returned: object) -> dict[str, float | None]:
    """Merge metrics.json with the returned metrics, and write it if it is missing. Non-finite values become None."""
    file = out / FILE_NAME
    try:
        written = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise StagewiseError(f'{file} is not JSON ({error}). Write something like {{"accuracy": 0.9}}.') from None
    if isinstance(written, dict) and isinstance(written.get("metrics"), dict):  # the form of validation.json
        written = written["metrics"]
    metrics = {**dict(_numbers(written, "")), **dict(_numbers(returned, ""))}
    if len(metrics) > MAX_METRICS:
        raise StagewiseError(
            f"The task gives more than the limit of {MAX_METRICS:,} metrics. Put those in another file."
        )
    if metrics and not file.exists():
        atomic.write_text(file, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
    return metrics


def _numbers(value: object, name: str) -> Iterator[tuple[str, float | None]]:
    """Yield each number with its name: its nested keys joined by slashes, or `value` for a bare number."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(item, f"{name}/{key}" if name else str(key))
        return
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:  # of NumPy or torch
        value = value.item()
    if isinstance(value, int | float):
        yield name or "value", float(value) if math.isfinite(value) else None
