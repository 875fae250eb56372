"""What a real run does to the results before and after its jobs."""

import logging
from collections.abc import Collection

from stagewise.checkpoints import checksums
from stagewise.errors import StagewiseError
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic, locks, provenance
from stagewise.store.folders import StageFolder, fitted_file, revision_mark
from stagewise.store.links import REPORT_BASIS, REPORT_FILES, report_basis, report_folder
from stagewise.weights import side_files

log = logging.getLogger(__name__)


def outdated_stages(plan: Plan) -> list[Stage]:
    """Those built on weights that have been replaced, and all that follow from them."""
    outdated: dict[str, Stage] = {}
    for stage in plan.stages:
        folder = StageFolder(stage.fingerprint)
        if folder.outdated() or not outdated.keys().isdisjoint(folder.record().built_on):
            outdated[stage.fingerprint] = stage
    return list(outdated.values())


def set_aside(stage: Stage, reason: str, *, forced: bool = False) -> None:
    def refuse(holder: str) -> None:
        raise StagewiseError(f'Stage "{stage.name}" {reason}, but it is being written by {holder}. Stop that first.')

    folder = StageFolder(stage.fingerprint)
    with locks.hold(folder.lock, refuse):
        if folder.record().attempts:
            log.info('Stage "%s" %s. Its earlier result is now in %s.', stage.name, reason, folder.set_aside())
        if forced:
            folder.update(forced=True)


def retire_outdated(plan: Plan) -> None:
    for stage in outdated_stages(plan):
        set_aside(stage, "was built on weights that have since changed")


def protect_results(stages: Collection[Stage]) -> None:
    """Snakemake is about to remove these stages' checkpoint.ckpt, which may be the last name of a result."""
    for stage in stages:
        folder = StageFolder(stage.fingerprint)
        if not folder.publish() and checksums.is_sealed(folder.checkpoint):  # its record is lost
            second_name = folder.checkpoint_at(checksums.read_seal(folder.checkpoint).step)
            if not second_name.exists():
                atomic.hard_link(folder.checkpoint, second_name)


def restore_side_files(plan: Plan) -> None:
    for stage in plan.stages:
        final = StageFolder(stage.fingerprint).final_checkpoint()
        if final and checksums.is_sealed(final):
            side_files.restore(stage)
        elif final:
            log.warning("%s is cut off or was replaced. Restore it, or use --forcerun train_%s.", final, stage.name)


def forget_stale_files(plan: Plan) -> None:
    """Remove what Snakemake would take for current, and what a rule makes again from what stays."""
    basis = report_folder(plan) / REPORT_BASIS
    if basis.exists() and basis.read_text() != report_basis(plan):
        for name in REPORT_FILES:
            basis.with_name(name).unlink(missing_ok=True)
    for stage in plan.stages:
        if stage.blocks and stage.fits_blocks and not StageFolder(stage.fingerprint).record().attempts:
            fit = fitted_file(stage.blocks)
            if not revision_mark(fit).exists():  # any seed may have made it; each stage that used it has a copy
                fit.unlink(missing_ok=True)


def warn_of_changed_code(plan: Plan) -> None:
    warned: set[str] = set()
    for stage in plan.stages:
        record = StageFolder(stage.fingerprint).record()
        if (
            record.state == "done"
            and stage.name not in warned
            and (changed := provenance.changed_modules(record.modules))
        ):
            warned.add(stage.name)
            log.warning(
                'Stage "%s" is reused, but its code has changed since it was trained: %s. To train it again, '
                "set a new `version`; to do so on every change, list the files under `track`.",
                stage.name,
                ", ".join(changed),
            )
