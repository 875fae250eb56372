"""Applies `warmup_steps` and the ramps of the optimizers' settings.

They change a parameter group only during the optimizer's step. No scheduler and no checkpoint sees that, so they
combine with any scheduler.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from stagewise.checkpoints.stage_entry import BuiltOptimizer
from stagewise.config.ramps import Ramp, ramps_of
from stagewise.errors import StagewiseError, did_you_mean, errors_about, some_of
from stagewise.plan.fingerprints import optimizer_specs
from stagewise.plan.stages import Stage
from stagewise.training.optim.optimizer_building import group_numbers
from stagewise.training.optim.optimizer_state import unsharded
from stagewise.training.optim.schedules import Warmup


@dataclass(frozen=True)
class _RampedSetting:
    ramp: Ramp
    optimizer: int
    groups: list[int]
    added_from: float  # the groups from this number on, which a hook may add, follow it too
    name: str
    index: int | None  # within a setting such as `betas`
    base_rate: float | None  # the lr that the ramp stands in for

    def value(self, current: Any, step: int) -> Any:
        value = self.ramp.at(step)
        if self.index is not None:
            return tuple(value if at == self.index else item for at, item in enumerate(current))
        if not self.base_rate:
            return value
        return current if value == self.base_rate else value * (current / self.base_rate)  # with a scheduler's factor


class _Target(NamedTuple):
    """What a ramp's key names."""

    optimizer: int
    group: str | None  # None for the optimizer's own setting
    name: str
    inner: list[str]  # the rest of the key, such as an index into `betas`


def _target(key: str, optimizers: list[str]) -> _Target:
    """`optimizers` has their names. Those of a LightningModule are numbered."""
    section, *parts = key.split(".")
    if section == "optimizer" and len(optimizers) > 1:
        raise StagewiseError(f"needs the number of one of the module's optimizers, as in optimizers.0.{key}.")
    if section == "optimizers" and parts[0] not in optimizers:
        raise StagewiseError(f'names the optimizer "{parts[0]}". There are: {some_of(optimizers)}.')
    number, parts = (optimizers.index(parts[0]), parts[2:]) if section == "optimizers" else (0, parts)
    group, parts = (parts[1], parts[2:]) if parts[0] == "groups" and len(parts) > 2 else (None, parts)
    return _Target(number, group, parts[0], parts[1:])


class StepSettings:
    def __init__(self, stage: Stage, warmup: Warmup, current_step: Callable[[], int]) -> None:
        self.stage = stage
        self.warmup = warmup
        self.current_step = current_step
        self.ramped: list[_RampedSetting] = []
        self.replaced: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each group, with its own values

    def attach(self, trainer: Trainer, built: Sequence[BuiltOptimizer], model: nn.Module) -> None:
        """Hook into the optimizers' steps, unless there is no ramp and the warm-up is over."""
        specs, optimizers = optimizer_specs(self.stage.settings), trainer.optimizers
        names = list(specs) or [str(number) for number in range(len(optimizers))]
        for key, ramp in ramps_of(self.stage.settings.ramps, "optimizer").items():
            with errors_about(self.stage.where("ramps", key)):
                target = _target(key, names)
                written = specs[names[target.optimizer]]["optimizer"].get("groups", []) if specs else None
                optimizer, as_built = optimizers[target.optimizer], built[target.optimizer]
                schedulers = [
                    one.scheduler for one in trainer.lr_scheduler_configs if one.scheduler.optimizer is optimizer
                ]
                ignores_lr = any(isinstance(one, OneCycleLR | CyclicLR) for one in schedulers)
                self.ramped += self._settings(key, ramp, target, optimizer, as_built, written, model, ignores_lr)
        if self.ramped or self.warmup.factor(self.current_step()) < 1:
            for number, optimizer in enumerate(optimizers):
                optimizer.register_step_pre_hook(functools.partial(self._replace, number))
                optimizer.register_step_post_hook(self._restore)

    def _settings(
        self,
        key: str,
        ramp: Ramp,
        target: _Target,
        optimizer: Optimizer,
        built: BuiltOptimizer,
        written: list[dict[str, Any]] | None,
        model: nn.Module,
        ignores_lr: bool,
    ) -> list[_RampedSetting]:
        """`written` is the config's `groups`, or None for the optimizer of a LightningModule."""
        groups, name, defaults = built["groups"], target.name, unsharded(optimizer).defaults
        if name not in defaults:
            hint = did_you_mean(name, defaults) or f" It has: {some_of(defaults)}."
            raise StagewiseError(f'names "{name}", which {built["class"].rpartition(".")[2]} does not use.{hint}')
        index = _index_within(defaults[name], target)
        numbers: Sequence[int | None] = range(len(groups))
        if written is not None:
            numbers = group_numbers(optimizer, written, dict(model.named_parameters(remove_duplicate=False)))
        if target.group not in (None, *map(str, range(len(groups if written is None else written)))):
            raise StagewiseError(f"names the group {target.group}, which does not exist. Groups count from 0.")
        chosen = []
        for at, (group, number) in enumerate(zip(groups, numbers, strict=False)):
            has_own_ramp = key.replace(f".{name}", f".groups.{number}.{name}") in self.stage.settings.ramps
            if written is None:  # a module's groups keep the ratios of their rates
                has_own_value = name != "lr" and _listed(group[name]) != _listed(defaults[name])
            else:
                has_own_value = number is not None and name in written[number]
            if str(number) == target.group if target.group else not (has_own_ramp or has_own_value):
                chosen.append(at)
        if not chosen and written is None:
            raise StagewiseError(f"would have no effect, as each group has its own. Name one, as in groups.0.{name}.")
        if not chosen:  # its parameters may be frozen in this stage
            return []
        first = groups[chosen[0]]
        base = float(first.get("initial_lr", first["lr"]) if target.group else defaults["lr"]) if name == "lr" else None
        if name == "lr" and built["schedulers"] and (not base or ignores_lr):
            raise StagewiseError(
                "is the base of the scheduler's rates, but those do not follow from lr here. Give the optimizer an lr "
                "above 0 and a scheduler that scales it, or write the whole schedule as the ramp."
            )
        added_from = math.inf if target.group else len(groups)
        return [_RampedSetting(ramp, target.optimizer, chosen, added_from, name, index, base)]

    def _values(self, optimizer: int, number: int, group: dict[str, Any]) -> dict[str, Any]:
        """Return the settings that differ from the group's own in the coming step."""
        step = self.current_step()
        values: dict[str, Any] = {}
        for setting in self.ramped:
            if setting.optimizer == optimizer and (number in setting.groups or number >= setting.added_from):
                values[setting.name] = setting.value(values.get(setting.name, group[setting.name]), step)
        if (factor := self.warmup.factor(step)) < 1 and group.get("lr") is not None:
            values["lr"] = values.get("lr", group["lr"]) * factor
        return values

    def rates(self, optimizers: Sequence[Optimizer]) -> list[float | None]:
        """Return each parameter group's rate for the next step; None where the optimizer chooses its own."""
        return [
            self._values(at, number, group).get("lr", group["lr"])
            for at, optimizer in enumerate(optimizers)
            for number, group in enumerate(optimizer.param_groups)
            if "lr" in group
        ]

    def _replace(self, at: int, optimizer: Optimizer, *_: Any) -> None:
        self.replaced = []
        for number, group in enumerate(optimizer.param_groups):
            values = self._values(at, number, group)
            self.replaced.append((group, {name: group[name] for name in values}))
            group.update(values)

    def _restore(self, *_: Any) -> None:
        for group, own in self.replaced:
            group.update(own)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _index_within(default: Any, target: _Target) -> int | None:
    """Return which number of a setting such as `betas` the key names, or None for a setting that is one number."""
    if isinstance(default, list | tuple):
        if target.inner not in [[str(index)] for index in range(len(default))]:
            raise StagewiseError(f"needs one of its {len(default)} numbers, as in {target.name}.0.")
        return int(target.inner[0])
    if target.inner or isinstance(default, bool) or not isinstance(default, int | float | Tensor):
        raise StagewiseError("names a setting that is not a number.")
    return None
