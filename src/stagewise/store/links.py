"""The links that give fingerprinted results their readable names."""

from pathlib import Path

from stagewise.config.schema import Split
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic
from stagewise.store.folders import RESULTS, StageFolder

EVALUATED: tuple[Split, ...] = ("validation", "test")


def stage_link(plan: Plan, stage: Stage) -> Path:
    return RESULTS / plan.name / stage.name


def evaluation_file(stage: Stage, split: Split) -> Path:
    return StageFolder(stage.fingerprint).evaluation(split, stage.evaluation(split))


def link_results(plan: Plan) -> None:
    for stage in plan.stages:
        folder = StageFolder(stage.fingerprint)
        with atomic.writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
        atomic.point(stage_link(plan, stage), folder.path)
        for split in EVALUATED:
            link_evaluation(stage, split)


def link_evaluation(stage: Stage, split: Split) -> None:
    """`<split>.json` is this config's evaluation, or absent: never that of other settings."""
    link = StageFolder(stage.fingerprint).path / f"{split}.json"
    if (target := evaluation_file(stage, split)).exists():
        atomic.point(link, target)
    elif link.is_symlink():
        link.unlink(missing_ok=True)
