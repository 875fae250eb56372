"""Applies `modes`: whether frozen modules, and all the others, run with dropout."""

import logging
from collections.abc import Sequence

from torch import nn

from stagewise.config.schema.settings import Settings
from stagewise.errors import some_of

log = logging.getLogger(__name__)

_RANDOM_IN_TRAINING = ("Dropout", "DropPath", "StochasticDepth")


def frozen_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By name: each module whose parameters are all frozen, and all that is within one."""
    found = {}
    for name, module in model.named_modules():
        parameters = list(module.parameters())
        within_frozen = bool(name) and name.rpartition(".")[0] in found
        if within_frozen or (parameters and not any(parameter.requires_grad for parameter in parameters)):
            found[name] = module
    return found


def apply_modes(model: nn.Module, settings: Settings) -> list[nn.Module]:
    """Set each module's mode as `modes` asks. Returns those that are to stay in eval mode, whatever a hook does."""
    if not (settings.modes.frozen or settings.modes.trainable):
        return []
    frozen, in_eval_mode = frozen_modules(model), []
    for name, module in model.named_modules():
        mode = settings.modes.frozen if name in frozen else settings.modes.trainable
        if mode:
            module.training = mode == "train"
        if mode == "eval":
            in_eval_mode.append(module)
    return in_eval_mode


def keep_in_eval(modules: Sequence[nn.Module]) -> None:
    """Set these modules' own mode. `eval()` would also set that of their children."""
    for module in modules:
        module.training = False


def warn_of_surprising_modes(model: nn.Module, settings: Settings, kept_in_eval: Sequence[nn.Module]) -> None:
    """Name modules whose mode nobody has chosen: those that train in eval mode, and frozen ones with dropout."""
    in_eval_mode = [
        name or "the whole model"
        for name, module in model.named_modules()
        if not module.training
        and module not in kept_in_eval
        and any(parameter.requires_grad for parameter in module.parameters())
    ]
    if in_eval_mode:
        log.warning(
            "These modules will train in eval mode, without dropout or new statistics: %s. "
            "from_pretrained leaves a model so. Choose with modes.trainable: train, or modes.trainable: eval.",
            some_of(in_eval_mode, 4),
        )
    if settings.modes.frozen or (settings.frozen is None and settings.trainable is None):
        return
    if noisy := [name for name, module in frozen_modules(model).items() if module.training and _has_dropout(module)]:
        log.warning(
            "These modules are frozen, but their dropout is on: %s. "
            "Choose with modes.frozen: eval, or modes.frozen: train.",
            some_of(noisy, 4),
        )


def _has_dropout(module: nn.Module) -> bool:
    is_dropout = any(word in type(module).__name__ for word in _RANDOM_IN_TRAINING)
    rates = [
        value
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or (is_dropout and name == "p"))
    ]
    return any(rates)
