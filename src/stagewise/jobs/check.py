"""Imports every target of every stage and checks its arguments, before anything trains."""

import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset

from stagewise.config.instantiate import SettingProblem, locate, problems, takes
from stagewise.config.schema.sections import BUILT_IN_LOGGERS, metric_spec
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import SCHEDULER_KEYS, SPLITS
from stagewise.config.tree import TARGET
from stagewise.data.splits import offered_arguments
from stagewise.errors import ConfigError, did_you_mean
from stagewise.plan.fingerprints import optimizer_specs
from stagewise.plan.stages import Plan, Stage
from stagewise.training.model.building import FROM_BLOCKS, section_problems
from stagewise.training.model.shared_module import STAGE_STEPS

log = logging.getLogger(__name__)


def check_plan(plan: Plan) -> None:
    messages: dict[str, None] = {}
    before: Settings | None = None
    for stage in plan.stages:
        before = before if stage.parent else None
        found = list(_object_problems(stage)) or list(_role_problems(stage.settings, before))
        messages.update(dict.fromkeys(f"{stage.where(*problem.path)} {problem.predicate}" for problem in found))
        before = None if found else stage.settings
    if messages:
        raise ConfigError("\n".join(messages))
    for message in dict.fromkeys(message for stage in plan.stages for message in _shared_splits(stage.settings)):
        log.warning("%s", message)


def _object_problems(stage: Stage) -> Iterator[SettingProblem]:
    settings = stage.settings

    def under(path: tuple[Any, ...], spec: dict[str, Any] | None, **options: Any) -> Iterator[SettingProblem]:
        for problem in problems(spec, **options) if spec else ():
            yield SettingProblem((*path, *problem.path), problem.predicate)

    yield from under(("model",), settings.model, offered=FROM_BLOCKS if settings.blocks else ())
    for name, scope in optimizer_specs(settings).items():
        path = ("optimizers", name) if name else ()
        yield from under((*path, "optimizer"), _without(scope["optimizer"], "groups"), supplied=1)
        scheduler = _without(scope["scheduler"] or {}, *SCHEDULER_KEYS)
        yield from under((*path, "scheduler"), scheduler, supplied=1, offered=(STAGE_STEPS,))
    yield from under(("loss",), settings.loss, is_callable=True)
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
    yield from under(("loader", "collate"), settings.loader.collate, is_callable=True)
    for name, spec in settings.metrics.items():
        yield from under(("metrics", name), metric_spec(spec), is_callable=True)
    for index, spec in enumerate(settings.callbacks):
        yield from under(("callbacks", index), spec)
    for split in SPLITS:
        overrides = ((settings.data or {}).get("splits") or {}).get(split) or {}
        for problem in under((), settings.split(split), offered=offered_arguments(settings)):
            overridden = (problem.path[0] if problem.path else TARGET) in overrides
            yield SettingProblem(("data", *(("splits", split) if overridden else ()), *problem.path), problem.predicate)


def _without(spec: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key not in keys}


def _missing_extras(settings: Settings) -> Iterator[SettingProblem]:
    targets = [spec[TARGET] for spec in settings.loggers]
    needs: list[tuple[tuple[str, ...], str, str]] = []
    needs += [(("loggers",), name, name) for name, target in BUILT_IN_LOGGERS.items() if target in targets]
    needs += [(("export", "onnx"), name, "onnx") for name in ("onnxscript", "onnxruntime") if settings.export.onnx]
    for path, module, extra in needs:
        if importlib.util.find_spec(module) is None:
            yield SettingProblem(path, f"needs {module}. In your clone, run: pip install '.[{extra}]'")


def _unknown_metrics(settings: Settings) -> Iterator[SettingProblem]:
    """For the shared module, whose metrics are known before it runs."""
    known = ["loss", *(f"loss_{name}" for name in settings.losses), *settings.metrics]
    for section in ("score", "require"):
        for name in getattr(settings, section):
            if not any(
                f"{own}/".startswith(f"{metric}/") for metric in known for own in (name, name.removeprefix("val_"))
            ):
                hint = did_you_mean(name, known) or f" There are: {', '.join(known)}."
                yield SettingProblem((section, name), f"is no metric.{hint}")


def _is_class(spec: dict[str, Any] | None, base: type) -> bool:
    target = locate(spec[TARGET]) if spec else None
    return isinstance(target, type) and issubclass(target, base)


def _role_problems(settings: Settings, before: Settings | None) -> Iterator[SettingProblem]:
    """What can be told from the classes alone. A function's result shows only when it is called."""
    if _is_class(settings.model, nn.Module):
        yield from section_problems(settings, locate(settings.model[TARGET]))  # type: ignore[arg-type]
        yield from () if _is_class(settings.model, LightningModule) else _unknown_metrics(settings)
    if _is_class(settings.split("training"), Dataset) and settings.loader.batch_size is None:
        yield SettingProblem(("loader",), "has no batch_size. Add one, as in loader: {batch_size: 32}.")
    if _is_class(settings.scheduler, ReduceLROnPlateau) and not (settings.scheduler or {}).get("monitor"):
        yield SettingProblem(("scheduler",), "needs a metric to watch. Add one such as monitor: val_loss.")
    if (
        before
        and settings.handoff == "full"
        and _is_class(before.optimizer, object)
        and _is_class(settings.optimizer, object)
    ):
        old, new = (locate(spec[TARGET]) for spec in (before.optimizer or {}, settings.optimizer or {}))
        if old is not new:
            yield SettingProblem(
                ("optimizer", TARGET),
                f"is {new.__name__}, but the stage before used {old.__name__}, whose state cannot carry over. "
                "Write handoff: weights in this stage, which keeps the weights and starts a fresh optimizer.",
            )


def _shared_splits(settings: Settings) -> Iterator[str]:
    spec = settings.split("training")
    if spec and _is_class(spec, Dataset) and not takes(locate(spec[TARGET]), "split"):
        for split in (
            split for split in SPLITS[1:] if settings.split(split) == spec and not settings.is_held_out(split)
        ):
            yield (
                f"{spec[TARGET]} takes no `split` argument, so the {split} split is the training data. "
                f"Set data.splits.{split} to other arguments or to null, or use holdout."
            )
