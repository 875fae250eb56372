"""Applies `trainable` and `frozen`."""

import logging

from torch import nn
from torch.nn.parameter import is_lazy

from stagewise.errors import ConfigError
from stagewise.plan.stages import Stage
from stagewise.weights.loading.matching import matching_keys, unmatched

log = logging.getLogger(__name__)


def freeze(model: nn.Module, stage: Stage) -> list[nn.Module]:
    """Set which parameters train. Returns the frozen modules that must not update their statistics."""
    settings = stage.settings
    section = "trainable" if settings.trainable is not None else "frozen"
    patterns = getattr(settings, section)
    if patterns is None:
        return []
    keys = list(model.state_dict(keep_vars=True))
    for index, pattern in enumerate(patterns):
        if problem := unmatched(keys, pattern):
            raise ConfigError(f"{stage.where(section, index)} {problem}")
    named = set(matching_keys(keys, patterns))
    # A tied weight is named if any of its names is.
    chosen = {id(tensor) for key, tensor in model.state_dict(keep_vars=True).items() if key in named}
    for parameter in model.parameters():
        if section == "trainable":
            parameter.requires_grad = id(parameter) in chosen and (
                parameter.is_floating_point() or parameter.is_complex()
            )
        elif id(parameter) in chosen:
            parameter.requires_grad = False
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters() if not is_lazy(parameter)]
    log.info(
        "Training %s of %s parameters.",
        f"{sum(n for n, on in sizes if on):,}",
        f"{sum(n for n, _ in sizes):,}",
    )

    def is_frozen(module: nn.Module) -> bool:
        if parameters := list(module.parameters(recurse=False)):
            return not any(parameter.requires_grad for parameter in parameters)
        return (id(module.running_mean) in chosen) == (section == "frozen")

    return [
        module for module in model.modules() if getattr(module, "running_mean", None) is not None and is_frozen(module)
    ]
