"""Decides which stored results still count, and moves aside or removes those that do not."""

import logging

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Plan, Stage
from stagewise.store import locks, provenance
from stagewise.store.folders import Store
from stagewise.store.links import REPORT_BASIS, REPORT_FILES, report_basis, report_folder
from stagewise.store.records import revision_mark

log = logging.getLogger(__name__)


def outdated_stages(store: Store, plan: Plan) -> list[Stage]:
    """The stages that were built on weights which have been replaced, and all that follow from them."""
    outdated: dict[str, Stage] = {}
    for stage in plan.stages:
        folder = store.folder(stage.fingerprint)
        if folder.is_outdated() or any(source in outdated for source in folder.record().built_on):
            outdated[stage.fingerprint] = stage
    return list(outdated.values())


def settled_stages(store: Store, plan: Plan) -> set[str]:
    """The fingerprints of the finished stages whose ancestors are finished too."""
    outdated = {stage.fingerprint for stage in outdated_stages(store, plan)}
    settled: set[str] = set()
    for stage in plan.stages:
        is_finished = store.folder(stage.fingerprint).final_checkpoint() and stage.fingerprint not in outdated
        if is_finished and settled.issuperset(stage.built_on):
            settled.add(stage.fingerprint)
    return settled


def set_aside(store: Store, stage: Stage, reason: str, *, forced: bool = False) -> None:
    """Move a stage's result out of the way, so that it trains from its start."""

    def refuse(holder: str) -> None:
        raise StagewiseError(f'Stage "{stage.name}" {reason}, but it is being written by {holder}. Stop that first.')

    folder = store.folder(stage.fingerprint)
    with locks.hold(folder.lock, refuse):
        if folder.record().attempts:
            moved_to = folder.set_aside()
            log.info('Stage "%s" %s. Its earlier result is now in %s.', stage.name, reason, moved_to)
        if forced:
            folder.update(forced=True)


def set_outdated_aside(store: Store, plan: Plan) -> None:
    for stage in outdated_stages(store, plan):
        set_aside(store, stage, "was built on weights that have since changed")


def remove_stale_files(store: Store, plan: Plan) -> None:
    """Remove reports and fits that Snakemake would take for current. Their rules make them again."""
    basis = report_folder(store, plan) / REPORT_BASIS
    if basis.exists() and basis.read_text() != report_basis(store, plan):
        for name in REPORT_FILES:
            basis.with_name(name).unlink(missing_ok=True)
    for stage in plan.stages:
        if stage.blocks and stage.fits_blocks and not store.folder(stage.fingerprint).record().attempts:
            fit = store.fitted_file(stage.blocks)
            if not revision_mark(fit).exists():  # any seed may have made it; each stage that used it has a copy
                fit.unlink(missing_ok=True)


def warn_of_changed_code(store: Store, plan: Plan) -> None:
    """Name each finished stage whose source files have changed, once for all variants."""
    warned: set[str] = set()
    for stage in plan.stages:
        record = store.folder(stage.fingerprint).record()
        if record.state != "done" or stage.name in warned:
            continue
        if changed := provenance.changed_modules(record.modules):
            warned.add(stage.name)
            log.warning(
                'Stage "%s" is reused, but its code has changed since it was trained: %s. To train it again, '
                "set a new `version`; to do so on every change, list the files under `track`.",
                stage.name,
                ", ".join(changed),
            )
