"""The links that give fingerprinted results their readable names."""

from pathlib import Path

from stagewise.config.schema.value_types import SPLITS, Split
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic
from stagewise.store.folders import RESULTS, STORE, StageFolder

EVALUATED: tuple[Split, ...] = ("validation", "test")
REPORT_FILES = ("report.html", "summary.csv")
REPORT_BASIS = "basis"
_LINKED = (*EVALUATED, "export", "onnx", *(f"predictions-{split}" for split in SPLITS))
_NAMES = {"export": "export", "onnx": "model.onnx", **{kind: f"{kind}.csv" for kind in _LINKED[-3:]}}


def stage_link(plan: Plan, stage: Stage) -> Path:
    return RESULTS / plan.name / stage.key


def evaluation_file(stage: Stage, split: Split) -> Path:
    return StageFolder(stage.fingerprint).evaluation(split, stage.evaluation(split))


def output_file(stage: Stage, kind: str) -> Path:
    """What a rule makes of a stage's weights lies in a folder that is named by the rule's own settings."""
    export = stage.settings.export
    if kind in EVALUATED:
        return evaluation_file(stage, "test" if kind == "test" else "validation")
    if kind == "gate":
        settings: object = [stage.evaluation("validation"), stage.settings.require]
    elif kind.startswith("predictions"):
        settings = stage.settings.split(next(split for split in SPLITS if kind.endswith(split)))
    else:
        conversion = {"dtype", "submodule", "shard_mb"}
        keys = {"onnx": {"optimize", "opset"}, "export": conversion, "publish": {"publish", *conversion}}[kind]
        settings = export.model_dump(include=keys, exclude_defaults=True)
    return StageFolder(stage.fingerprint).path / "outputs" / digest([kind, settings]) / _name(kind)


def _name(kind: str) -> str:
    return _NAMES.get(kind, f"{kind}.json")


def report_folder(plan: Plan) -> Path:
    shown = [[stage.key, stage.fingerprint, *map(stage.evaluation, EVALUATED)] for stage in plan.stages]
    return STORE / "reports" / digest([plan.name, shown])


def report_basis(plan: Plan) -> str:
    """A digest of the results that a report of the plan shows."""
    shown: list[object] = []
    for stage in plan.stages:
        record = StageFolder(stage.fingerprint).record()
        files = [evaluation_file(stage, split) for split in EVALUATED]
        shown += [record.state, record.weights, *(file.read_text(encoding="utf-8") for file in files if file.exists())]
    return digest(shown)


def logger_folder(stage: Stage) -> Path:
    return STORE / "loggers" / stage.curriculum


def link_results(plan: Plan) -> None:
    for stage in plan.stages:
        folder = StageFolder(stage.fingerprint)
        with atomic.writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
        atomic.symlink(stage_link(plan, stage), folder.path)
        link_outputs(stage)
        if stage.settings.loggers:
            logger_folder(stage).mkdir(parents=True, exist_ok=True)
            atomic.symlink(stage_link(plan, stage).with_name("_loggers"), logger_folder(stage))
    link_report(plan, report_folder(plan))


def link_outputs(stage: Stage) -> None:
    for kind in _LINKED:
        _link_if_there(StageFolder(stage.fingerprint).path / _name(kind), output_file(stage, kind))


def link_report(plan: Plan, folder: Path) -> None:
    for name in REPORT_FILES:
        _link_if_there(RESULTS / plan.name / name, folder / name)


def _link_if_there(link: Path, target: Path) -> None:
    """The name is this config's output, or absent: never that of other settings."""
    if target.exists():
        atomic.symlink(link, target)
    elif link.is_symlink():
        link.unlink(missing_ok=True)
