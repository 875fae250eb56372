"""Applies `trainable` and `frozen`."""

import logging

from torch import nn
from torch.nn.parameter import is_lazy

from stagewise.errors import ConfigError
from stagewise.plan.stages import Stage
from stagewise.weights.loading.float_types import has_32_bit_weights, narrow_weights, widen
from stagewise.weights.loading.matching import matching_keys, unmatched

log = logging.getLogger(__name__)


def freeze(model: nn.Module, stage: Stage) -> list[nn.Module]:
    """Set which parameters train, and give them the bits for it.

    Returns the frozen modules that must not update their running statistics.
    """
    frozen_norms = _apply_patterns(model, stage)
    trains_narrow_weights = any(weight.requires_grad for weight in narrow_weights(model).values())
    if trains_narrow_weights and has_32_bit_weights(stage.settings.trainer.precision):
        widen(model)
    return frozen_norms


def _apply_patterns(model: nn.Module, stage: Stage) -> list[nn.Module]:
    section = "trainable" if stage.settings.trainable is not None else "frozen"
    if getattr(stage.settings, section) is None and not stage.settings.adapter:
        return []
    named = _named_tensors(model, stage, section)
    if stage.settings.adapter:  # `trainable` adds to its weights, and `frozen` takes from them
        of_adapter = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
        named = of_adapter | named if section == "trainable" else of_adapter - named
        section = "trainable"
    for parameter in model.parameters():
        if section == "trainable":
            can_train = parameter.is_floating_point() or parameter.is_complex()
            parameter.requires_grad = id(parameter) in named and can_train
        elif id(parameter) in named:
            parameter.requires_grad = False
    _log_sizes(model)

    def is_frozen(norm: nn.Module) -> bool:
        if parameters := list(norm.parameters(recurse=False)):
            return not any(parameter.requires_grad for parameter in parameters)
        is_named = id(norm.running_mean) in named
        return is_named if section == "frozen" else not is_named

    norms = [module for module in model.modules() if getattr(module, "running_mean", None) is not None]
    return [norm for norm in norms if is_frozen(norm)]


def _named_tensors(model: nn.Module, stage: Stage, section: str) -> set[int]:
    """The ids of the tensors that the section's patterns name. A tied one is named if any of its names is."""
    state, patterns = model.state_dict(keep_vars=True), getattr(stage.settings, section) or []
    for index, pattern in enumerate(patterns):
        if problem := unmatched(list(state), pattern):
            raise ConfigError(f"{stage.where(section, index)} {problem}")
    return {id(state[key]) for key in matching_keys(state, patterns)}


def _log_sizes(model: nn.Module) -> None:
    parameters = [parameter for parameter in model.parameters() if not is_lazy(parameter)]
    total = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    log.info("Training %s of %s parameters.", f"{trainable:,}", f"{total:,}")
