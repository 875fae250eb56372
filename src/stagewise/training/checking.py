"""Imports every target of every stage and checks its arguments, before anything trains."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset

from stagewise.config.objects import Problem, locate, problems, takes
from stagewise.config.schema import SCHEDULER_KEYS, SPLITS, Settings
from stagewise.config.tree import TARGET
from stagewise.data.splits import offered_arguments
from stagewise.errors import ConfigError
from stagewise.plan.stages import Plan, Stage
from stagewise.training.modules import section_problems

log = logging.getLogger(__name__)


def check_plan(plan: Plan) -> None:
    messages: dict[str, None] = {}
    before: Settings | None = None
    for stage in plan.stages:
        found = list(_object_problems(stage)) or list(_role_problems(stage.settings, before))
        messages.update(dict.fromkeys(f"{stage.where(*problem.path)} {problem.predicate}" for problem in found))
        before = None if found else stage.settings
    if messages:
        raise ConfigError("\n".join(messages))
    for message in dict.fromkeys(message for stage in plan.stages for message in _shared_splits(stage.settings)):
        log.warning("%s", message)


def _object_problems(stage: Stage) -> Iterator[Problem]:
    settings = stage.settings

    def under(path: tuple[Any, ...], spec: dict[str, Any] | None, **options: Any) -> Iterator[Problem]:
        for problem in problems(spec, **options) if spec else ():
            yield Problem((*path, *problem.path), problem.predicate)

    yield from under(("model",), settings.model)
    yield from under(("optimizer",), settings.optimizer, supplied=1)
    scheduler = {key: value for key, value in (settings.scheduler or {}).items() if key not in SCHEDULER_KEYS}
    yield from under(("scheduler",), scheduler, supplied=1)
    yield from under(("loss",), settings.loss, is_callable=True)
    yield from under(("loader", "collate"), settings.loader.collate, is_callable=True)
    for name, spec in settings.metrics.items():
        yield from under(("metrics", name), spec, is_callable=True)
    for index, spec in enumerate(settings.callbacks):
        yield from under(("callbacks", index), spec)
    for split in SPLITS:
        overrides = ((settings.data or {}).get("splits") or {}).get(split) or {}
        for problem in under((), settings.split(split), offered=offered_arguments(settings)):
            overridden = (problem.path[0] if problem.path else TARGET) in overrides
            yield Problem(("data", *(("splits", split) if overridden else ()), *problem.path), problem.predicate)


def _is_class(spec: dict[str, Any] | None, base: type) -> bool:
    target = locate(spec[TARGET]) if spec else None
    return isinstance(target, type) and issubclass(target, base)


def _role_problems(settings: Settings, before: Settings | None) -> Iterator[Problem]:
    """What can be told from the classes alone. A function's result shows only when it is called."""
    if _is_class(settings.model, nn.Module):
        yield from section_problems(settings, locate(settings.model[TARGET]))  # type: ignore[arg-type]
    if _is_class(settings.split("training"), Dataset) and settings.loader.batch_size is None:
        yield Problem(("loader",), "has no batch_size. Add one, as in loader: {batch_size: 32}.")
    if _is_class(settings.scheduler, ReduceLROnPlateau) and not (settings.scheduler or {}).get("monitor"):
        yield Problem(("scheduler",), "needs a metric to watch. Add one such as monitor: val_loss.")
    if (
        before
        and settings.handoff == "full"
        and _is_class(before.optimizer, object)
        and _is_class(settings.optimizer, object)
    ):
        old, new = (locate(spec[TARGET]) for spec in (before.optimizer or {}, settings.optimizer or {}))
        if old is not new:
            yield Problem(
                ("optimizer", TARGET),
                f"is {new.__name__}, but the stage before used {old.__name__}, whose state cannot carry over. "
                "Write handoff: weights in this stage, which keeps the weights and starts a fresh optimizer.",
            )


def _shared_splits(settings: Settings) -> Iterator[str]:
    spec = settings.split("training")
    if spec and _is_class(spec, Dataset) and not takes(locate(spec[TARGET]), "split"):
        for split in (split for split in SPLITS[1:] if settings.split(split) == spec):
            yield (
                f"{spec[TARGET]} takes no `split` argument, so the {split} split is the training data. "
                f"Set data.splits.{split} to other arguments, or to null."
            )
