"""Carries on from a checkpoint of plain Lightning, or of someone's own script."""

import logging
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from stagewise.errors import StagewiseError, some_of
from stagewise.training.optim.handoff import catch_up, parameter_names, steps_taken, unsharded
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.stored_tensors import StoredTensor
from stagewise.weights.formats.tensor_reader import read_all, read_tensor

log = logging.getLogger(__name__)

_OPTIMIZERS = ("optimizer_states", "optimizer_state", "optimizer_state_dict", "optimizer", "optim", "opt")
_SCHEDULERS = ("lr_schedulers", "scheduler_state", "scheduler_state_dict", "scheduler", "lr_scheduler")
# These come and go with PyTorch's versions, or with a scheduler, and tell nothing about the class.
_INCIDENTAL = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable", "maximize"),
    *("decoupled_weight_decay", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "verbose"),
}
_WAY_OUT = "Make the config match, or take only the weights with init."


def _states(checkpoint: CheckpointFile, names: tuple[str, ...]) -> list[dict[str, Any]]:
    found: Any = next(
        (checkpoint.content[name] for name in names if isinstance(checkpoint.content.get(name), dict | list)), []
    )
    return found if isinstance(found, list) else [found]


def optimizer_states(checkpoint: CheckpointFile) -> list[dict[str, Any]]:
    states = _states(checkpoint, _OPTIMIZERS) if isinstance(checkpoint.content, dict) else []
    if not states or not all(isinstance(state, dict) and {"state", "param_groups"} <= state.keys() for state in states):
        raise StagewiseError(f"{checkpoint.path} holds no optimizer state to continue. Take its weights with init.")
    return states


def step_and_epoch(checkpoint: CheckpointFile) -> tuple[int, int]:
    """A script that records no step has left it in its optimizer. The data goes on with a new epoch."""
    counts = [entry.get("step", 0) for entry in optimizer_states(checkpoint)[0]["state"].values()][:1]
    counted = int(read_tensor(counts[0]) if isinstance(counts[0], StoredTensor) else counts[0]) if counts else 0
    epoch = checkpoint.number("epoch")
    return counted if checkpoint.step is None else checkpoint.step, 0 if epoch is None else epoch + 1


def take_over(trainer: Trainer, checkpoint: CheckpointFile) -> None:
    """State goes by position, as it has no names. The config's settings win, and each difference is named."""
    states, schedules = optimizer_states(checkpoint), read_all(_states(checkpoint, _SCHEDULERS))
    if len(states) != len(trainer.optimizers):
        raise StagewiseError(
            f"{checkpoint.path} holds {len(states)} optimizers; the config, {len(trainer.optimizers)}."
        )
    for optimizer, state in zip(trainer.optimizers, states, strict=True):
        _check(trainer, optimizer, state := read_all(state), checkpoint)
        groups = [
            {**own, "params": saved["params"]}
            for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=True)
        ]
        for group, saved in zip(groups, state["param_groups"], strict=True):
            _name_differences(group, saved)
        optimizer.load_state_dict({"state": state["state"], "param_groups": groups})
    if len(schedules) != len(trainer.lr_scheduler_configs):
        log.warning(
            "The checkpoint holds %d scheduler(s) and the config %d, so the config's start afresh.",
            len(schedules),
            len(trainer.lr_scheduler_configs),
        )
        return
    for config, saved in zip(trainer.lr_scheduler_configs, schedules, strict=True):
        _continue_schedule(config.scheduler, saved, states[trainer.optimizers.index(config.scheduler.optimizer)])


def _check(trainer: Trainer, optimizer: Optimizer, state: dict[str, Any], checkpoint: CheckpointFile) -> None:
    old, new = (
        [len(group["params"]) for group in groups] for groups in (state["param_groups"], optimizer.param_groups)
    )
    if old != new:
        raise StagewiseError(
            f"The optimizer in {checkpoint.path} has groups of {old} parameters; the config's, of {new}. {_WAY_OUT}"
        )
    before, now = (set(groups[0]) - _INCIDENTAL for groups in (state["param_groups"], [unsharded(optimizer).defaults]))
    if now - before:
        raise StagewiseError(
            f"The optimizer in {checkpoint.path} is no {type(unsharded(optimizer)).__name__}: it has "
            f"{some_of(sorted(before))}, and lacks {some_of(sorted(now - before))}. {_WAY_OUT}"
        )
    for own, saved, names in zip(
        optimizer.param_groups, state["param_groups"], parameter_names(trainer, optimizer), strict=True
    ):
        for parameter, number, name in zip(own["params"], saved["params"], names, strict=True):
            shapes = [
                value.shape
                for value in state["state"].get(number, {}).values()
                if torch.is_tensor(value) and value.ndim
            ]
            if shapes and parameter.shape not in shapes and len(set(shapes)) == 1:
                raise StagewiseError(
                    f"The optimizer's state for {name} has the shape {list(shapes[0])} in {checkpoint.path}, but the "
                    f"parameter has {list(parameter.shape)}. {_WAY_OUT}"
                )


def _name_differences(own: dict[str, Any], saved: dict[str, Any]) -> None:
    old, new = ({**group, "lr": group.get("initial_lr", group.get("lr"))} for group in (saved, own))
    for key in sorted((new.keys() & old.keys()) - _INCIDENTAL):
        before, now = (list(value) if isinstance(value, tuple) else value for value in (old[key], new[key]))
        if before != now:
            log.warning("The optimizer's %s was %s, and is %s by the config.", key, before, now)


def _continue_schedule(scheduler: Any, saved: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
    own = {key for key in scheduler.state_dict() if not key.startswith("_")} - _INCIDENTAL - {"default_min_lr"}
    if lacking := sorted(own - saved.keys()):
        raise StagewiseError(
            f"The checkpoint's scheduler is no {type(scheduler).__name__}: it lacks {some_of(lacking)}. {_WAY_OUT}"
        )
    replay = steps_taken(scheduler, saved) is not None
    catch_up(scheduler, saved, replay)
    if not replay:  # what a plateau has cut stays cut
        for group, old in zip(scheduler.optimizer.param_groups, optimizer_state["param_groups"], strict=True):
            group["lr"] = min(group["lr"], old["lr"])
