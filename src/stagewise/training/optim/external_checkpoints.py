"""Continues from a checkpoint of plain Lightning or of a custom training script."""

import logging
import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from stagewise.errors import StagewiseError, some_of
from stagewise.tensor_files.reading import read_all
from stagewise.training.optim.optimizer_state import catch_up, parameter_names, steps_taken, unsharded
from stagewise.weights.formats.detection import CheckpointFile

log = logging.getLogger(__name__)

_OPTIMIZERS = ("optimizer_states", "optimizer_state", "optimizer_state_dict", "optimizer", "optim", "opt")
_SCHEDULERS = ("lr_schedulers", "scheduler_state", "scheduler_state_dict", "scheduler", "lr_scheduler")
# These keys depend on the PyTorch version or the scheduler, and so do not identify the class.
_INCIDENTAL = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable", "maximize"),
    *("decoupled_weight_decay", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "verbose"),
}
_REMEDY = "Make the config match, or take only the weights with init."


def _states(checkpoint: CheckpointFile, names: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return the list of states under the first of these names that the checkpoint has."""
    for name in names:
        found = checkpoint.content.get(name)
        if isinstance(found, dict | list):
            return found if isinstance(found, list) else [found]
    return []


def optimizer_states(checkpoint: CheckpointFile) -> list[dict[str, Any]]:
    states = _states(checkpoint, _OPTIMIZERS) if isinstance(checkpoint.content, dict) else []
    if not states or not all(isinstance(state, dict) and {"state", "param_groups"} <= state.keys() for state in states):
        raise StagewiseError(f"{checkpoint.path} holds no optimizer state to continue. Take its weights with init.")
    return states


def step_and_epoch(checkpoint: CheckpointFile) -> tuple[int, int]:
    """Return the step to continue from, and the epoch after the checkpoint's."""
    from_state = _steps_in_state(optimizer_states(checkpoint)[0])  # for a script that records no step
    step = from_state if checkpoint.step is None else checkpoint.step
    epoch = checkpoint.number("epoch")
    return step, 0 if epoch is None else epoch + 1


def _steps_in_state(optimizer_state: dict[str, Any]) -> int:
    first: dict[str, Any] = next(iter(optimizer_state["state"].values()), {})
    return int(read_all(first.get("step", 0)))


def take_over(trainer: Trainer, checkpoint: CheckpointFile) -> None:
    """Load the checkpoint's optimizers and schedulers. State is matched by position, as it has no names.

    The config's settings take precedence, and each difference is logged.
    """
    states, schedules = optimizer_states(checkpoint), read_all(_states(checkpoint, _SCHEDULERS))
    if len(states) != len(trainer.optimizers):
        raise StagewiseError(
            f"{checkpoint.path} holds {len(states)} optimizers, but the config has {len(trainer.optimizers)}."
        )
    for optimizer, stored in zip(trainer.optimizers, states, strict=True):
        state = read_all(stored)
        _check(trainer, optimizer, state, checkpoint)
        groups = [
            {**group, "params": saved["params"]}
            for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True)
        ]
        for group, saved in zip(groups, state["param_groups"], strict=True):
            _log_differences(group, saved)
        optimizer.load_state_dict({"state": state["state"], "param_groups": groups})
    configs = trainer.lr_scheduler_configs
    if schedules and configs and len(schedules) != len(configs):
        raise StagewiseError(
            f"{checkpoint.path} holds {len(schedules)} schedulers, but the config has {len(configs)}. {_REMEDY}"
        )
    if schedules and not configs:
        log.info("The config has no scheduler, so the checkpoint's schedule ends here.")
    for number, config in enumerate(configs):
        state = states[trainer.optimizers.index(config.scheduler.optimizer)]
        if schedules:
            _continue_schedule(config.scheduler, schedules[number], state)
        else:
            _advance_schedule_to_step(config, state["param_groups"][0], checkpoint)


def _check(trainer: Trainer, optimizer: Optimizer, state: dict[str, Any], checkpoint: CheckpointFile) -> None:
    """Raise if the state is for different parameter groups, a different class or different shapes."""
    old = [len(group["params"]) for group in state["param_groups"]]
    new = [len(group["params"]) for group in optimizer.param_groups]
    if old != new:
        raise StagewiseError(
            f"The optimizer in {checkpoint.path} has groups of {old} parameters, but the config has {new}. {_REMEDY}"
        )
    before = set(state["param_groups"][0]) - _INCIDENTAL
    now = set(unsharded(optimizer).defaults) - _INCIDENTAL
    if now - before:
        raise StagewiseError(
            f"The optimizer in {checkpoint.path} is not {type(unsharded(optimizer)).__name__}: it has "
            f"{some_of(sorted(before))}, and lacks {some_of(sorted(now - before))}. {_REMEDY}"
        )
    for group, saved, names in zip(
        optimizer.param_groups, state["param_groups"], parameter_names(trainer, optimizer), strict=True
    ):
        for parameter, number, name in zip(group["params"], saved["params"], names, strict=True):
            shapes = [
                value.shape
                for value in state["state"].get(number, {}).values()
                if torch.is_tensor(value) and value.ndim
            ]
            if shapes and parameter.shape not in shapes and len(set(shapes)) == 1:
                raise StagewiseError(
                    f"The optimizer's state for {name} has the shape {list(shapes[0])} in {checkpoint.path}, but the "
                    f"parameter has {list(parameter.shape)}. {_REMEDY}"
                )


def _log_differences(configured: dict[str, Any], saved: dict[str, Any]) -> None:
    old, new = ({**group, "lr": group.get("initial_lr", group.get("lr"))} for group in (saved, configured))
    for key in sorted((new.keys() & old.keys()) - _INCIDENTAL):
        before, now = (list(value) if isinstance(value, tuple) else value for value in (old[key], new[key]))
        if before != now:
            log.warning("The optimizer's %s was %s, and the config sets it to %s.", key, before, now)


def _continue_schedule(scheduler: Any, saved: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
    needed = {key for key in scheduler.state_dict() if not key.startswith("_")} - _INCIDENTAL - {"default_min_lr"}
    if lacking := sorted(needed - saved.keys()):
        raise StagewiseError(
            f"The checkpoint's scheduler is not {type(scheduler).__name__}: it lacks {some_of(lacking)}. {_REMEDY}"
        )
    replay = steps_taken(scheduler, saved) is not None
    catch_up(scheduler, saved, replay)
    if not replay:  # keep a plateau scheduler's reductions
        for group, old in zip(scheduler.optimizer.param_groups, optimizer_state["param_groups"], strict=True):
            group["lr"] = min(group["lr"], old["lr"])


def _advance_schedule_to_step(config: Any, saved_group: dict[str, Any], checkpoint: CheckpointFile) -> None:
    """Advance a scheduler that has no saved state to the checkpoint's step, and verify the learning rate."""
    scheduler = config.scheduler
    if not saved_group.get("initial_lr"):  # any scheduler would have set it
        log.info("The checkpoint shows no schedule, so %s starts here.", type(scheduler).__name__)
        return
    step, epoch = step_and_epoch(checkpoint)
    advances = (epoch if config.interval == "epoch" else step) // config.frequency
    group, factors = scheduler.optimizer.param_groups[0], []
    if group.get("initial_lr"):
        for count in (max(advances - 1, 0), min(advances, 1)):  # a script may save before its scheduler's step
            catch_up(scheduler, {"last_epoch": count}, replay=True)
            factors.append(float(group["lr"] / group["initial_lr"]))
    saved_factor = float(read_all(saved_group["lr"]) / read_all(saved_group["initial_lr"]))
    if not any(math.isclose(factor, saved_factor, rel_tol=1e-6) for factor in factors):
        raise StagewiseError(
            f"{checkpoint.path} was trained with a scheduler whose state it does not hold, and the config's "
            f"{type(scheduler).__name__} does not give its rate at step {step}. Make the config match. To start "
            "another schedule here, continue in a stage with steps: 0 and no scheduler, and add it in the next."
        )
