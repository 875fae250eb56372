"""Links from a stage's folder to the outputs of its jobs, which lie in folders named by their own settings."""

from stagewise.jobs.kinds import KINDS
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import StageFolder, Store
from stagewise.store.links import link_if_present, link_report, link_stage, report_folder


def link_results(store: Store, plan: Plan) -> None:
    """Make every name under results/<name>/ point to what this plan has there."""
    for stage in plan.stages:
        link_stage(store, plan, stage)
        link_outputs(store.folder(stage.fingerprint), stage)
    link_report(store, plan, report_folder(store, plan))


def link_outputs(folder: StageFolder, stage: Stage) -> None:
    for spec in KINDS.values():
        for argument in spec.linked_arguments:
            output = spec.output(folder, stage, argument)
            link_if_present(folder.path / output.name, output)
