"""The links that give results readable names, and the locations of reports and loggers' files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stagewise.config.choosing import BEST
from stagewise.config.schema.value_types import EVALUATED
from stagewise.plan.choices import BEST_RULE
from stagewise.plan.fingerprints import digest
from stagewise.plan.results import Result
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.task_folders import TaskFolder
from stagewise.store.validity import StoredVersion

REPORT_FILES = ("report.html", "summary.csv")
REPORT_BASIS = "basis"
"""The file beside a report that holds `report_basis` as it was when the report was written."""


def stage_link(store: Store, plan: Plan, result: Result) -> Path:
    """The readable name of a stage's or a task's folder."""
    return store.root / plan.name / result.key


def report_folder(store: Store, plan: Plan) -> Path:
    shown: list[object] = []
    for stage in plan.stages:
        further = [
            [label, stage.further_evaluation(request.name)] for label, request in stage.evaluation_requests.items()
        ]
        shown.append(
            [stage.key, stage.fingerprint, *map(stage.evaluation, EVALUATED), *further, *sorted(stage.versions.items())]
        )
    shown += [[task.key, task.fingerprint] for task in plan.tasks]
    shown += [*(choice.identity for choice in plan.choices), *(place.rule for place in plan.places)]
    return store.path / "reports" / digest([plan.name, shown])


def report_basis(store: Store, plan: Plan) -> str:
    """A digest of the results that a report of the plan shows."""
    shown: list[object] = []
    for stage in plan.stages:
        folder = store.folder(stage.fingerprint)
        record = folder.record()
        files = folder.evaluation_files(stage)
        shown += [record.state, record.weights, *(file.read_text(errors="replace") for file in files if file.exists())]
        shown += [kept.edits for kept in StoredVersion.in_folder(folder).kept()]
    for task in plan.tasks:
        folder = store.folder(task.fingerprint)
        record = folder.record()
        shown += [record.state, record.weights, *(kept.edits for kept in StoredVersion.in_folder(folder).kept())]
    return digest(shown)


def logger_folder(store: Store, stage: Stage) -> Path:
    return store.path / "loggers" / stage.curriculum


def link_folder(store: Store, plan: Plan, result: Stage | Task) -> None:
    """Create the result's folder and link its readable name to it. A task's link dangles until it succeeds."""
    folder = store.folder(result.fingerprint)
    with atomic.writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    target = TaskFolder(folder).files if isinstance(result, Task) else folder.path
    atomic.symlink(stage_link(store, plan, result), target)


def link_loggers(store: Store, plan: Plan, stages: Sequence[Stage]) -> None:
    """Link a variant's `_loggers` to its logger folder, or to a folder of links if it has several branches."""
    runs = {stage.branch: logger_folder(store, stage) for stage in stages if stage.settings.loggers}
    if not runs:
        return
    for folder in runs.values():
        folder.mkdir(parents=True, exist_ok=True)
    target = runs.get("")
    if target is None:
        target = store.path / "loggers" / digest({branch: folder.name for branch, folder in runs.items()})
        for branch, folder in runs.items():
            atomic.symlink(target / branch, folder)
    atomic.symlink(stage_link(store, plan, stages[0]).with_name("_loggers"), target)


def link_best(store: Store, plan: Plan) -> None:
    """Link the folder of the best variant, or remove the link while that is not known."""
    link, choice = store.root / plan.name / BEST, plan.choice(BEST_RULE)
    if choice and store.choice_file(choice).exists():
        atomic.symlink(link, store.choice_file(choice).with_name(BEST))
    elif link.is_symlink() and link.readlink().name == BEST:  # and not a stage of that name
        link.unlink(missing_ok=True)


def remove_unplanned_links(store: Store, plan: Plan) -> None:
    """Remove the links to results that the choices no longer include. A trial's number may now mean other values."""
    run_folder = store.root / plan.name
    planned = {result.key for result in plan.results}
    open_tasks = [run_folder / place.name for place in plan.places if place.name]
    for link in (*run_folder.glob("*=*/*"), *open_tasks):
        key = link.relative_to(run_folder).as_posix()
        is_stale = key not in planned and not link.name.startswith("_") and link.is_symlink()
        if is_stale and link.resolve().is_relative_to(store.path.resolve()):
            link.unlink(missing_ok=True)
    for folder in run_folder.glob("*=*"):
        with suppress(OSError):  # unless it is empty
            folder.rmdir()


def link_report(store: Store, plan: Plan, folder: Path) -> None:
    for name in REPORT_FILES:
        link_if_present(store.root / plan.name / name, folder / name)


def link_if_present(link: Path, target: Path) -> None:
    """Link to the target if it exists. Otherwise remove the link, which would show output of different settings."""
    if target.exists():
        atomic.symlink(link, target)
    elif link.is_symlink():
        link.unlink(missing_ok=True)
