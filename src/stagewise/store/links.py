"""The links that give fingerprinted results their readable names, and where reports and loggers' files lie."""

from pathlib import Path

from stagewise.config.schema.value_types import EVALUATED
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic
from stagewise.store.folders import Store

REPORT_FILES = ("report.html", "summary.csv")
REPORT_BASIS = "basis"
"""The file beside a report that holds `report_basis` as it was when the report was written."""


def stage_link(store: Store, plan: Plan, stage: Stage) -> Path:
    return store.root / plan.name / stage.key


def report_folder(store: Store, plan: Plan) -> Path:
    shown = [[stage.key, stage.fingerprint, *map(stage.evaluation, EVALUATED)] for stage in plan.stages]
    return store.path / "reports" / digest([plan.name, shown])


def report_basis(store: Store, plan: Plan) -> str:
    """A digest of the results that a report of the plan shows."""
    shown: list[object] = []
    for stage in plan.stages:
        folder = store.folder(stage.fingerprint)
        record = folder.record()
        files = [folder.evaluation(stage, split) for split in EVALUATED]
        shown += [record.state, record.weights, *(file.read_text(encoding="utf-8") for file in files if file.exists())]
    return digest(shown)


def logger_folder(store: Store, stage: Stage) -> Path:
    return store.path / "loggers" / stage.curriculum


def link_stage(store: Store, plan: Plan, stage: Stage) -> None:
    """Make the stage's folder if need be, and point its name at it."""
    folder, link = store.folder(stage.fingerprint), stage_link(store, plan, stage)
    with atomic.writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    atomic.symlink(link, folder.path)
    if stage.settings.loggers:
        logger_folder(store, stage).mkdir(parents=True, exist_ok=True)
        atomic.symlink(link.with_name("_loggers"), logger_folder(store, stage))


def link_report(store: Store, plan: Plan, folder: Path) -> None:
    for name in REPORT_FILES:
        link_if_present(store.root / plan.name / name, folder / name)


def link_if_present(link: Path, target: Path) -> None:
    """Point the link at the target, or remove it: it must never show the output of other settings."""
    if target.exists():
        atomic.symlink(link, target)
    elif link.is_symlink():
        link.unlink(missing_ok=True)
