"""Decides which stored results still count, and moves aside or removes those that do not."""

import json
import logging

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.store import locks, provenance
from stagewise.store.folders import Store
from stagewise.store.links import REPORT_BASIS, REPORT_FILES, report_basis, report_folder
from stagewise.store.records import basis_file, revision_mark
from stagewise.store.task_folders import is_finished

log = logging.getLogger(__name__)


def outdated_results(store: Store, plan: Plan) -> list[Stage | Task]:
    """The stages and tasks that were built on something which has been replaced, and all that follow from them."""
    outdated: dict[str, Stage | Task] = {}
    for result in plan.results:
        built_on = store.folder(result.fingerprint).record().built_on
        if store.has_replaced(built_on) or any(source in outdated for source in built_on):
            outdated[result.fingerprint] = result
    return list(outdated.values())


def settled_results(store: Store, plan: Plan) -> set[str]:
    """The fingerprints of the finished stages and tasks whose ancestors are finished too."""
    finished = [result for result in plan.results if is_finished(store, result)]
    outdated = {result.fingerprint for result in outdated_results(store, plan)} if finished else set()
    settled: set[str] = set()
    for result in finished:
        if result.fingerprint not in outdated and settled.issuperset(result.built_on):
            settled.add(result.fingerprint)
    return settled


def set_aside(store: Store, result: Stage | Task, reason: str, *, forced: bool = False) -> None:
    """Move a result out of the way, so that it is computed from its start."""
    title = f'{result.KIND} "{result.name}"'

    def refuse(holder: str) -> None:
        raise StagewiseError(f"{title} {reason}, but it is being written by {holder}. Stop that first.")

    folder = store.folder(result.fingerprint)
    with locks.hold(folder.lock, refuse):
        if folder.record().attempts:
            moved_to = folder.set_aside()
            log.info("%s %s. Its earlier result is now in %s.", title, reason, moved_to)
        if forced:
            folder.update(forced=True)


def set_outdated_aside(store: Store, plan: Plan) -> None:
    for result in outdated_results(store, plan):
        set_aside(store, result, "was built on weights or files that have since changed")


def remove_stale_files(store: Store, plan: Plan) -> None:
    """Remove reports, fits and evaluations that Snakemake would take for current. Their rules make them again."""
    for stage in plan.stages:
        if stage.uses:
            _remove_stale_evaluations(store, stage)
    basis = report_folder(store, plan) / REPORT_BASIS
    if basis.exists() and basis.read_text() != report_basis(store, plan):
        for name in REPORT_FILES:
            basis.with_name(name).unlink(missing_ok=True)
    for stage in plan.stages:
        if stage.blocks and stage.fits_blocks and not store.folder(stage.fingerprint).record().attempts:
            fit = store.fitted_file(stage.blocks)
            if not revision_mark(fit).exists():  # any seed may have made it; each stage that used it has a copy
                fit.unlink(missing_ok=True)


def _remove_stale_evaluations(store: Store, stage: Stage) -> None:
    for file in store.folder(stage.fingerprint).evaluation_files(stage):
        if basis_file(file).exists() and store.has_replaced(json.loads(basis_file(file).read_bytes())):
            file.unlink(missing_ok=True)


def warn_of_changed_code(store: Store, plan: Plan) -> None:
    """Name each finished stage and task whose source files have changed, once for all variants."""
    warned: set[str] = set()
    for result in plan.results:
        record = store.folder(result.fingerprint).record()
        if record.state != "done" or result.name in warned:
            continue
        if changed := provenance.changed_modules(record.modules):
            warned.add(result.name)
            done, do = ("ran", "run") if isinstance(result, Task) else ("was trained", "train")
            log.warning(
                '%s "%s" is reused, but its code has changed since it %s: %s. To %s it again, '
                "set a new `version`; to do so on every change, list the files under `track`.",
                result.KIND,
                result.name,
                done,
                ", ".join(changed),
                do,
            )


def warn_of_changed_evaluations(store: Store, plan: Plan) -> None:
    """A task may read any file in a stage's folder, but only the stage's weights count in its fingerprint."""
    for task in plan.tasks:
        recorded = store.folder(task.fingerprint).record().task
        before = recorded.evaluations if recorded else {}
        if changed := [file for file, now in task.evaluations_in_reach.items() if before.get(file, now) != now]:
            stage, _, file = changed[0].partition("/")
            log.warning(
                "%s is reused, but %s has other settings than when it ran. If it reads that file, "
                "name it in the task's settings as ${result:%s}/%s, and it runs again on every change.",
                task.title,
                changed[0],
                stage,
                file,
            )
