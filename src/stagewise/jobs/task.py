"""Runs a task, unless it has succeeded already. Its files count only once all of them are safely there."""

import json
import logging
import os
import random
import sys
import time
from contextlib import chdir, suppress
from pathlib import Path

import yaml

from stagewise.config.hub_repositories import using_pins
from stagewise.config.instantiate import build
from stagewise.errors import StagewiseError
from stagewise.file_digests import cached_digests
from stagewise.job_context import TaskContext
from stagewise.jobs.shell_commands import run_command
from stagewise.jobs.shell_scripts import scripts_of_snapshot
from stagewise.jobs.task_metrics import collect_metrics
from stagewise.jobs.task_processes import ending_new_processes
from stagewise.plan.fingerprints import digest
from stagewise.plan.job_scopes import task_scope
from stagewise.plan.tasks import OUT, Task
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.provenance.recorder import Recorder
from stagewise.provenance.watching import unwatched
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.store.recording import recording, span_so_far
from stagewise.store.records import REVISION, TaskRecord
from stagewise.store.task_folders import LISTED_FILES, TaskFolder, refuse_damaged_inputs
from stagewise.store.writers import sole_writer
from stagewise.weights.sources.stage_inputs import hash_seed_of

log = logging.getLogger(__name__)


def run_task(job: TaskContext) -> None:
    paths = TaskFolder(job.folder)
    with sole_writer(job.folder, job.task):
        if paths.is_whole():
            log.info("Finished already; there is nothing to run.")
        else:
            _attempt(job.folder, job.task)
        atomic.write_text(job.output, json.dumps({"metrics": paths.metrics()}, indent=2, ensure_ascii=False) + "\n")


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
    refuse_changed_files(task)  # which it may have read at any time
    return returned


def _conditions_of_files_read(task: Task, recorder: Recorder) -> dict[str, str]:
    """For the evaluations and exports in the stages' folders that it was given. What a command reads cannot be seen."""
    read = recorder.journal.result_files
    return {name: one for name, one in task.conditions.items() if task.command or name.rpartition("/")[2] in read}


def _prepare_folder(folder: StageFolder, task: Task) -> Path:
    """Clear away what earlier attempts left, and record this one. Returns the folder that it is to fill."""
    paths = TaskFolder(folder)
    if folder.record().state == "done":
        log.info("Some of its files are missing or damaged. They are all now in %s.", folder.set_aside())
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
        except SystemExit as exit_request:  # as a script's main function ends
            if exit_request.code not in (0, None):
                raise StagewiseError(f"The function exited with {exit_request.code!r}.") from None
            return None


def _seed_generators() -> None:
    """Let every attempt draw the same numbers, from those libraries that the function's module has imported."""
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
