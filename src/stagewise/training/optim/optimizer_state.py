"""Carries optimizer and scheduler state over by parameter name. A changed setting takes precedence.

A setting has changed if it differs *as built*: each checkpoint records what `configure_optimizers` returned before any
step. That works both for the shared module and for a user's own optimizers.
"""

import copy
import functools
import inspect
import logging
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from stagewise.checkpoints.codec import encode
from stagewise.checkpoints.stage_entry import BuiltOptimizer
from stagewise.errors import StagewiseError, some_of
from stagewise.nested import tree_leaves

log = logging.getLogger(__name__)

_NOT_SETTINGS = ("params", "param_names")
_SCHEDULED = ("lr", "initial_lr", "momentum", "betas")
# Scheduler state with an entry for each parameter group; it follows from the optimizer, not from the schedule.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")
_COUNTERS = ("last_epoch", "_step_count")
_NEED_EXTRA_STATE = ("amsgrad", "centered")
_REMEDY = "Write handoff: weights in this stage, which keeps the weights and starts a fresh optimizer."


def unsharded(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds this rank's state."""
    inner: Optimizer = vars(optimizer)["optim"] if hasattr(optimizer, "consolidate_state_dict") else optimizer
    return inner


def class_of(optimizer: Optimizer) -> str:
    kind = type(unsharded(optimizer))
    return f"{kind.__module__}.{kind.__qualname__}"


def refuse_divided_closures(trainer: Trainer) -> None:
    """Raise for LBFGS, whose closure would compute only one of a step's micro-batches."""
    for optimizer in map(unsharded, trainer.optimizers):
        if isinstance(optimizer, LBFGS):
            raise StagewiseError(
                f"{type(optimizer).__name__} computes the loss of its whole batch again within a step, so the batch "
                "cannot be divided. Remove loader.micro_batch_size, and train on one process."
            )


def parameter_names(trainer: Trainer, optimizer: Optimizer) -> list[list[str]]:
    """Return each group's parameter names. A parameter outside the module is named by its position."""
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
    return [
        [names.get(id(parameter), f"#{number}.{position}") for position, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def as_built(trainer: Trainer, schedules: Sequence[str | None]) -> list[BuiltOptimizer]:
    """Describe the optimizers before their first step.

    `schedules` has, for each scheduler, a string that identifies its settings, or None to derive one from its state.
    """
    return [
        {
            "class": class_of(optimizer),
            "names": parameter_names(trainer, optimizer),
            "groups": [_settings(group) for group in optimizer.param_groups],
            "schedulers": {
                number: schedules[number] or f"{config.interval} {config.frequency} {_signature(config.scheduler)}"
                for number, config in enumerate(trainer.lr_scheduler_configs)
                if config.scheduler.optimizer is optimizer
            },
        }
        for optimizer in trainer.optimizers
    ]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's settings as plain values, which compare equal after saving and loading."""
    chosen = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
    plain = {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in chosen.items()}
    return {
        key: list(value) if isinstance(value, tuple) else value for key, value in encode(plain, "optimizer").items()
    }


def _signature(scheduler: Any) -> str:
    """Return a string that is equal for schedulers with equal settings, before their first step."""
    state = {key: value for key, value in scheduler.state_dict().items() if key not in (*_PER_GROUP, "_schedulers")}
    inner = [_signature(part) for part in getattr(scheduler, "_schedulers", ())]
    return f"{type(scheduler).__name__} {sorted(encode(state, 'scheduler').items())} {inner}"


def numbers_in(value: Any) -> Iterator[float]:
    """The numbers that a scheduler or a spec holds, also within a scheduler's parts and lambdas."""
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in tree_leaves(value):
            yield from numbers_in(item)
    elif isinstance(value, functools.partial):
        yield from numbers_in([value.args, value.keywords])
    elif inspect.isfunction(value):
        captured = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        yield from (item for item in captured if isinstance(item, int | float))
    elif isinstance(value, LRScheduler):
        yield from numbers_in({name: item for name, item in vars(value).items() if name not in _COUNTERS})


def has_hidden_settings(scheduler: Any) -> bool:
    """Whether the scheduler, or one nested in it, calls a function with captured values or defaults."""
    for function in getattr(scheduler, "lr_lambdas", ()):
        if not inspect.isfunction(function) or function.__closure__ or function.__defaults__:
            return True
    return any(map(has_hidden_settings, getattr(scheduler, "_schedulers", ())))


def resume(trainer: Trainer, checkpoint: dict[str, Any], names: Sequence[list[list[str]]]) -> None:
    """Restore the optimizers and schedulers of the same stage, exactly as the checkpoint has them."""
    if len(names) != len(trainer.optimizers):
        raise StagewiseError("The number of optimizers has changed since this stage's checkpoint was saved.")
    for optimizer, state, groups in zip(trainer.optimizers, checkpoint["optimizer_states"], names, strict=True):
        _restore(trainer, optimizer, state, groups)
    for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        config.scheduler.load_state_dict(copy.deepcopy(state))


def _restore(trainer: Trainer, optimizer: Optimizer, state: dict[str, Any], names: list[list[str]]) -> None:
    if parameter_names(trainer, optimizer) != names:  # the user's code has added groups while training
        if unsharded(optimizer) is not optimizer:
            raise StagewiseError("The optimizer's groups have changed while training, which needs strategy: ddp.")
        parameters = dict(trainer.lightning_module.named_parameters())
        if unknown := [name for group in names for name in group if name not in parameters]:
            raise StagewiseError(f"The checkpoint's optimizer holds {some_of(unknown)}, which the model lacks.")
        optimizer.param_groups = [{"params": [parameters[name] for name in group]} for group in names]
    optimizer.load_state_dict(copy.deepcopy(state))  # a copy, as the checkpoint's tensors are mapped from its file


def refuse_replaced(saved: Sequence[BuiltOptimizer]) -> None:
    """Raise if the checkpoint's state is that of another class than `configure_optimizers` builds."""
    for optimizer in saved:
        built, in_use = optimizer["class"], optimizer.get("class_in_use", optimizer["class"])
        if in_use != built:
            raise StagewiseError(
                f"The checkpoint's optimizer is not the {built.rpartition('.')[2]} that configure_optimizers builds, "
                f"as a hook has replaced it with {in_use.rpartition('.')[2]}. Change the optimizer in a new stage "
                "instead, with handoff: weights."
            )


def hand_over(
    trainer: Trainer,
    checkpoint: dict[str, Any],
    names: Sequence[list[list[str]]],
    parents: Sequence[BuiltOptimizer],
    built: Sequence[BuiltOptimizer],
    *,
    other_model: bool,
    restarted: Collection[int],
) -> None:
    """Give a new stage's optimizers the state of its parent's, as far as their settings agree.

    `parents` and `built` describe the two stages' optimizers, and `names` the parameters in the checkpoint.
    `restarted` holds the numbers of the schedulers that start again although their settings are the parent's.
    """
    refuse_replaced(parents)
    _refuse_changed_classes(parents, built)
    for index, optimizer in enumerate(trainer.optimizers):
        old, new, state = parents[index], built[index], checkpoint["optimizer_states"][index]
        same_schedule = list(old["schedulers"].values()) == list(new["schedulers"].values())
        same_schedule &= new["schedulers"].keys().isdisjoint(restarted)
        continued = []  # each scheduler that continues, with its saved state
        if same_schedule:
            for number, saved_number in zip(new["schedulers"], old["schedulers"], strict=True):
                continued.append(
                    (trainer.lr_scheduler_configs[number].scheduler, checkpoint["lr_schedulers"][saved_number])
                )
        # A lambda's settings cannot be inspected, and the model's arguments may have changed them.
        is_opaque = other_model and any(isinstance(scheduler, LambdaLR) for scheduler, _ in continued)
        if same_schedule and not is_opaque and old["names"] == new["names"] and old["groups"] == new["groups"]:
            _restore(trainer, optimizer, state, names[index])
            for scheduler, saved in continued:
                scheduler.load_state_dict(copy.deepcopy(saved))
        else:
            replayed = bool(continued) and all(steps_taken(*pair) is not None for pair in continued)
            _adapt(optimizer, state, names[index], old, new, from_base=replayed or not same_schedule)
            for scheduler, saved in continued:
                catch_up(scheduler, saved, replayed)


def _refuse_changed_classes(parents: Sequence[BuiltOptimizer], built: Sequence[BuiltOptimizer]) -> None:
    before = [optimizer["class"].rpartition(".")[2] for optimizer in parents]
    now = [optimizer["class"].rpartition(".")[2] for optimizer in built]
    if before != now:
        raise StagewiseError(
            f"The optimizer was {' and '.join(before)} in the stage before, and is {' and '.join(now)} now, "
            f"so its state cannot carry over. {_REMEDY}"
        )


def _adapt(
    optimizer: Optimizer,
    saved: dict[str, Any],
    saved_names: list[list[str]],
    old: BuiltOptimizer,
    new: BuiltOptimizer,
    *,
    from_base: bool,
) -> None:
    """Load the parent's state into the new groups. `from_base` leaves scheduled values as they were built."""
    by_name = {
        name: saved["state"].get(number)
        for names, group in zip(saved_names, saved["param_groups"], strict=True)
        for name, number in zip(names, group["params"], strict=True)
    }
    groups = Optimizer.state_dict(optimizer)["param_groups"]
    state, fresh = {}, []
    for group, names, built in zip(groups, new["names"], new["groups"], strict=True):
        for name, number in zip(names, group["params"], strict=True):
            if by_name.get(name) is not None:
                state[number] = by_name[name]
            elif name not in by_name:
                fresh.append(name)
        overlaps = [len(set(names) & set(others)) for others in old["names"]]
        if max(overlaps):
            closest = overlaps.index(max(overlaps))
            group.update(_carried(saved["param_groups"][closest], old["groups"][closest], built, from_base))
    if fresh:
        log.info("Fresh optimizer state for %s.", some_of(fresh))
    optimizer.load_state_dict(copy.deepcopy({**saved, "state": state, "param_groups": groups}))


def _carried(current: dict[str, Any], old: dict[str, Any], new: dict[str, Any], from_base: bool) -> dict[str, Any]:
    """Return the values of the parent's group that carry over."""
    switched = [key for key in _NEED_EXTRA_STATE if new.get(key) and not old.get(key)]
    if "centered" in new and new["momentum"] and not old["momentum"]:  # RMSprop
        switched.append("momentum")
    if switched:
        raise StagewiseError(f"The optimizer's {switched[0]} needs state that the stage before did not keep. {_REMEDY}")
    skipped = _NOT_SETTINGS + _SCHEDULED if from_base else _NOT_SETTINGS
    kept = {key: value for key, value in current.items() if key not in skipped and old.get(key) == new.get(key)}
    if not from_base and old["lr"] != new["lr"] and old["lr"] and current["lr"] != old["lr"]:
        kept["lr"] = current["lr"] * new["lr"] / old["lr"]  # keep a plateau scheduler's reductions
    return kept


def steps_taken(scheduler: Any, saved: dict[str, Any]) -> int | None:
    """Return how often the scheduler has stepped, or None if that alone does not determine its state."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return None
    steps = saved.get("last_epoch", saved.get("_schedulers", [{}])[0].get("last_epoch"))
    return steps if isinstance(steps, int) else None


def catch_up(scheduler: Any, saved: dict[str, Any], replay: bool) -> None:
    """Advance a scheduler with new base rates to the saved position, by replaying its steps or loading its state."""
    if not replay:
        per_group = {key: value for key, value in scheduler.state_dict().items() if key in _PER_GROUP}
        scheduler.load_state_dict({**copy.deepcopy(saved), **per_group})
        return
    # Most schedulers compute each rate from the previous one, so only a replay gives the rate for a new base.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(steps_taken(scheduler, saved) or 0):
            scheduler.step()


def forget(trainer: Trainer, parameters: Iterable[torch.Tensor]) -> None:
    """Drop the state of these parameters, so that one which trains again later starts afresh."""
    for parameter in parameters:
        for optimizer in trainer.optimizers:
            unsharded(optimizer).state.pop(parameter, None)
