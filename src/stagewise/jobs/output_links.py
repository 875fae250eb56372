"""Links from a stage's folder to the outputs of its jobs, which are in subfolders named after their settings."""

from collections.abc import Iterator
from pathlib import Path

from stagewise.jobs.kinds import KINDS
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import StageFolder, Store
from stagewise.store.links import (
    link_best,
    link_folder,
    link_if_present,
    link_loggers,
    link_report,
    remove_unplanned_links,
    report_folder,
)


def link_results(store: Store, plan: Plan) -> None:
    """Make every name under results/<name>/ point to this plan's result."""
    link_best(store, plan)
    if plan.chooses:
        remove_unplanned_links(store, plan)
    for result in plan.results:
        link_folder(store, plan, result)
    _remove_other_links(store, plan)
    for stage in plan.trained:
        link_outputs(store.folder(stage.fingerprint), stage)
    for stages in plan.variants().values():
        link_loggers(store, plan, stages)
    link_report(store, plan, report_folder(store, plan))


def _remove_other_links(store: Store, plan: Plan) -> None:
    """Remove links to user-named outputs, such as extra evaluations, that are no longer in the config."""
    wanted = {
        store.folder(stage.fingerprint).path / output.name
        for stage in plan.stages
        for output in linked_outputs(store.folder(stage.fingerprint), stage)
    }
    patterns = [spec.link_pattern for spec in KINDS.values() if spec.link_pattern]
    for stage in plan.stages:
        links = [link for pattern in patterns for link in store.folder(stage.fingerprint).path.glob(pattern)]
        for link in links:
            if link not in wanted and link.is_symlink():
                link.unlink(missing_ok=True)


def link_outputs(folder: StageFolder, stage: Stage) -> None:
    for output in linked_outputs(folder, stage):
        link_if_present(folder.path / output.name, output)


def linked_outputs(folder: StageFolder, stage: Stage) -> Iterator[Path]:
    for spec in KINDS.values():
        arguments = spec.arguments(stage) if spec.link_pattern else spec.linked_arguments
        for argument in arguments:
            yield spec.output(folder, stage, argument)
