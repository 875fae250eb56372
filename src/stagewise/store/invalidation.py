"""Finds the stored results that are no longer valid, and sets them aside or removes them."""

import logging

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.store import locks
from stagewise.store.folders import Store
from stagewise.store.links import REPORT_BASIS, REPORT_FILES, report_basis, report_folder
from stagewise.store.outputs import made_from_of
from stagewise.store.task_folders import is_finished

log = logging.getLogger(__name__)


def built_on_replaced(store: Store, plan: Plan) -> list[Stage | Task]:
    """Return the stages and tasks that were built on a replaced result, and their descendants."""
    outdated: dict[str, Stage | Task] = {}
    for result in plan.results:
        built_on = store.folder(result.fingerprint).made_from.results
        if store.has_replaced(built_on) or any(source in outdated for source in built_on):
            outdated[result.fingerprint] = result
    return list(outdated.values())


def settled_results(store: Store, plan: Plan) -> set[str]:
    """The fingerprints of the finished stages and tasks whose ancestors are finished too."""
    finished = [result for result in plan.results if is_finished(store, result)]
    outdated = {result.fingerprint for result in built_on_replaced(store, plan)} if finished else set()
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


def set_replaced_aside(store: Store, plan: Plan) -> None:
    for result in built_on_replaced(store, plan):
        set_aside(store, result, "was built on weights or files that have since changed")


def remove_stale_files(store: Store, plan: Plan) -> None:
    """Remove stale reports and evaluations that Snakemake would consider up to date, so that it remakes them."""
    for stage in plan.stages:
        if stage.uses:
            _remove_stale_evaluations(store, stage)
    basis = report_folder(store, plan) / REPORT_BASIS
    if basis.exists() and basis.read_text() != report_basis(store, plan):
        for name in REPORT_FILES:
            basis.with_name(name).unlink(missing_ok=True)


def _remove_stale_evaluations(store: Store, stage: Stage) -> None:
    for file in store.folder(stage.fingerprint).evaluation_files(stage):
        if file.exists() and store.has_replaced(made_from_of(file).results):
            file.unlink(missing_ok=True)
