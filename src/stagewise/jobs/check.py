"""Imports every target of every stage and task, and checks its arguments, before anything runs."""

import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset

from stagewise.config.hub_repositories import tokenizer_repository
from stagewise.config.instantiate import SettingProblem, locate, problems, takes
from stagewise.config.names import AFTER_TRAINING, find_metric, suggest_metric
from stagewise.config.schema.sections import BUILT_IN_LOGGERS, metric_spec
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import EVALUATED, SCHEDULER_KEYS, SPLITS, without_nulls
from stagewise.config.tree import TARGET
from stagewise.data.splits import offered_arguments
from stagewise.errors import ConfigError
from stagewise.plan.fingerprints import optimizer_specs
from stagewise.plan.results import key_of
from stagewise.plan.stages import Plan, Stage, scheduler_key
from stagewise.plan.tasks import Task
from stagewise.store.folders import Store
from stagewise.training.model.building import FROM_BLOCKS, is_lightning_module, section_problems
from stagewise.training.model.shared_module import STAGE_STEPS, spans_stage
from stagewise.training.optim.schedules import WarmupStableDecay
from stagewise.weights.pretrained_folders import holds_tokenizer

log = logging.getLogger(__name__)


def check_plan(store: Store, plan: Plan) -> None:
    """Raise one ConfigError with the problems of all stages."""
    if plan.examples:
        plan = Plan(
            name=plan.name, stages=[*plan.stages, *plan.examples.stages], tasks=[*plan.tasks, *plan.examples.tasks]
        )
    messages: list[str] = []
    valid: dict[str, Settings] = {}  # the stages without problems, by key
    for stage in plan.stages:
        parent = valid.get(key_of(stage.values, stage.parent_name)) if stage.parent_name else None
        found = [*_object_problems(stage), *_evaluation_problems(stage.settings)]
        found = found or list(_section_conflicts(stage.settings, parent))
        messages += [f"{stage.where(*problem.path)} {problem.predicate}" for problem in found]
        if not found:
            valid[stage.key] = stage.settings
    for task in plan.tasks:
        messages += [f"{task.where('run', *problem.path)} {problem.predicate}" for problem in _task_problems(task)]
    if messages:
        raise ConfigError("\n".join(dict.fromkeys(messages)))
    for message in dict.fromkeys(message for stage in plan.stages for message in _shared_splits(stage.settings)):
        log.warning("%s", message)


def _object_problems(stage: Stage) -> Iterator[SettingProblem]:
    """Yield the problems that would prevent building the stage's objects."""
    settings = stage.settings

    def under(path: tuple[Any, ...], spec: dict[str, Any] | None, **options: Any) -> Iterator[SettingProblem]:
        if spec:
            for problem in problems(spec, **options):
                yield SettingProblem((*path, *problem.path), problem.predicate)

    yield from under(("model",), settings.model, offered=FROM_BLOCKS if settings.blocks else ())
    yield from under(("adapter",), settings.adapter)
    for name, scope in optimizer_specs(settings).items():
        path = ("optimizers", name) if name else ()
        yield from under((*path, "optimizer"), _without(scope["optimizer"], "groups"), supplied=1)
        scheduler = _without(scope["scheduler"] or {}, *SCHEDULER_KEYS)
        yield from under((*path, "scheduler"), scheduler, supplied=1, offered=(STAGE_STEPS,))
    yield from under(("loss",), settings.loss, is_callable=True)
    from_collate = ("tokenizer",) if "tokenizer" in (settings.loader.collate or {}) else ()
    yield from under(("objective",), settings.objective, is_callable=True, offered=from_collate)
    for name, term in settings.losses.items():
        yield from under(("losses", name, "loss"), term.loss, is_callable=True)
    for section in ("batch_transforms", "monitors"):
        for index, spec in enumerate(getattr(settings, section)):
            yield from under((section, index), spec, is_callable=True)
    for name, block in settings.blocks.items():
        for index, spec in enumerate(block.steps):
            yield from under(("blocks", name, "steps", index), spec)
    for index, spec in enumerate(settings.loggers):
        yield from under(("loggers", index), spec, offered=("save_dir", "version"))
    yield from _missing_extras(settings)
    yield from _missing_tokenizer(stage)
    yield from under(("loader", "collate"), settings.loader.collate, is_callable=True)
    for name, spec in settings.metrics.items():
        yield from under(("metrics", name), metric_spec(spec), is_callable=True)
    for index, spec in enumerate(settings.callbacks):
        yield from under(("callbacks", index), spec)
    for split in SPLITS:
        overrides = ((settings.data or {}).get("splits") or {}).get(split) or {}
        for problem in under((), settings.split(split), offered=offered_arguments(settings)):
            key = problem.path[0] if problem.path else TARGET
            written_in = ("data", "splits", split) if key in overrides else ("data",)
            yield SettingProblem((*written_in, *problem.path), problem.predicate)


def _evaluation_problems(settings: Settings) -> Iterator[SettingProblem]:
    """Yield the problems with the data and metrics of the extra evaluations."""
    for name, evaluation in settings.evaluations.items():
        data = settings.for_evaluation(name).split(evaluation.split)
        if data and evaluation.data:
            for problem in problems(data, offered=offered_arguments(settings)):
                yield SettingProblem(("evaluations", name, "data", *problem.path), problem.predicate)
        for metric, entry in without_nulls(evaluation.metrics).items():
            path = ("evaluations", name, "metrics", metric)
            for problem in problems(metric_spec(entry), is_callable=True):
                yield SettingProblem((*path, *problem.path), problem.predicate)
            if _is_lightning_module(settings):
                yield SettingProblem(path, "would have no effect: a LightningModule logs its own metrics. Remove it.")


def _is_lightning_module(settings: Settings) -> bool:
    try:
        target = locate(settings.model[TARGET])
    except ConfigError:  # reported with the `model` section
        return False
    return isinstance(target, type) and is_lightning_module(target)


def _task_problems(task: Task) -> Iterator[SettingProblem]:
    spec = task.settings.run
    if spec is None:
        return
    for problem in problems({**spec, "out": None}):
        if problem.path == ("out",):
            yield SettingProblem((), f"is {spec[TARGET]}, which takes no `out`. Add it, for the output folder.")
        else:
            yield problem


def _without(spec: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key not in keys}


def _missing_extras(settings: Settings) -> Iterator[SettingProblem]:
    targets = [spec[TARGET] for spec in settings.loggers]
    needs: list[tuple[tuple[str, ...], str, str]] = []  # the key that asks, the module, and the extra that has it
    needs += [(("loggers",), name, name) for name, target in BUILT_IN_LOGGERS.items() if target in targets]
    if settings.export.onnx:
        needs += [(("export", "onnx"), name, "onnx") for name in ("onnxscript", "onnxruntime")]
    if settings.export.tokenizer:
        needs.append((("export", "tokenizer"), "transformers", "language"))
    for path, module, extra in needs:
        if importlib.util.find_spec(module) is None:
            yield SettingProblem(path, f"needs {module}. In your clone, run: pip install '.[{extra}]'")


def _missing_tokenizer(stage: Stage) -> Iterator[SettingProblem]:
    """Check a local tokenizer folder. A tokenizer from a task or the Hub does not exist yet, so it is skipped."""
    tokenizer = stage.settings.export.tokenizer
    if not tokenizer or "export" in stage.uses or tokenizer_repository(tokenizer):
        return
    if not holds_tokenizer(Path(tokenizer).expanduser()):
        yield SettingProblem(("export", "tokenizer"), f"is {tokenizer}, which is not a folder with a tokenizer.")


def _unknown_metrics(settings: Settings) -> Iterator[SettingProblem]:
    """Names in `score` and `require` that the shared module will not log."""
    known = ["loss", *(f"loss_{name}" for name in settings.losses), *settings.metrics]
    for section in ("score", "require"):
        for name in getattr(settings, section):
            # A metric with several values is logged as name/0, name/1 and so on.
            parts = name.split("/")
            candidates = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
            if not any(find_metric(candidate, known, AFTER_TRAINING) for candidate in candidates):
                yield SettingProblem((section, name), f"is not a metric.{suggest_metric(name, known)}")


def _is_class(spec: dict[str, Any] | None, base: type) -> bool:
    target = locate(spec[TARGET]) if spec else None
    return isinstance(target, type) and issubclass(target, base)


def _section_conflicts(settings: Settings, parent: Settings | None) -> Iterator[SettingProblem]:
    """Yield conflicts between sections. Only class targets are checked, as a function's return type is unknown."""
    if _is_class(settings.model, nn.Module):
        yield from section_problems(settings, locate(settings.model[TARGET]))  # type: ignore[arg-type]
        if not (_is_lightning_module(settings) or settings.objective):  # these two log what they like
            yield from _unknown_metrics(settings)
    if _is_class(settings.split("training"), Dataset) and settings.batch_size is None:
        yield SettingProblem(("loader",), "has no batch_size. Add one, as in loader: {batch_size: 32}.")
    if _is_class(settings.scheduler, ReduceLROnPlateau) and not (settings.scheduler or {}).get("monitor"):
        yield SettingProblem(("scheduler",), "needs a metric to watch. Add one such as monitor: val_loss.")
    for name, scope in optimizer_specs(settings).items() if settings.tokens else ():
        spec = scope["scheduler"]
        if spec and spans_stage(spec) and (locate(spec[TARGET]) is not WarmupStableDecay or spec["frequency"] > 1):
            yield SettingProblem(
                tuple(scheduler_key(name).split(".")),
                "needs the stage's number of steps, which a length in tokens does not give. Use "
                "stagewise.WarmupStableDecay without a frequency, or give the stage `steps`.",
            )
    if parent and parent.optimizer and settings.optimizer and settings.handoff == "full":
        old, new = locate(parent.optimizer[TARGET]), locate(settings.optimizer[TARGET])
        if isinstance(old, type) and isinstance(new, type) and old is not new:
            yield SettingProblem(
                ("optimizer", TARGET),
                f"is {new.__name__}, but the stage before used {old.__name__}, whose state cannot carry over. "
                "Write handoff: weights in this stage, which keeps the weights and starts a fresh optimizer.",
            )


def _shared_splits(settings: Settings) -> Iterator[str]:
    """Warnings for a validation or test split that is really the training data."""
    spec = settings.split("training")
    if not (spec and _is_class(spec, Dataset)) or takes(locate(spec[TARGET]), "split"):
        return
    for split in EVALUATED:
        if settings.split(split) == spec and not settings.is_held_out(split):
            yield (
                f"{spec[TARGET]} takes no `split` argument, so the {split} split is the training data. "
                f"Set data.splits.{split} to other arguments or to null, or use holdout."
            )
