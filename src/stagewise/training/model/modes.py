"""Applies `modes`: whether frozen modules, and all the others, run with dropout."""

from collections.abc import Iterator, Sequence

from torch import nn

from stagewise.config.schema.settings import Settings
from stagewise.errors import some_of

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
    """Returns the modules that are to stay in eval mode, whatever a hook does."""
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


def notices(model: nn.Module, settings: Settings, meant: Sequence[nn.Module]) -> Iterator[str]:
    """Where a mode that nobody has chosen may surprise. `meant` holds the modules that are in eval mode on purpose."""
    in_eval_mode = [
        name or "the whole model"
        for name, module in model.named_modules()
        if not module.training and module not in meant and any(p.requires_grad for p in module.parameters())
    ]
    if in_eval_mode:
        yield (
            f"These modules will train in eval mode, without dropout or new statistics: {some_of(in_eval_mode, 4)}. "
            "from_pretrained leaves a model so. Choose with modes.trainable: train, or modes.trainable: eval."
        )
    if settings.modes.frozen or (settings.frozen is None and settings.trainable is None):
        return
    if noisy := [name for name, module in frozen_modules(model).items() if module.training and _has_dropout(module)]:
        yield (
            f"These modules are frozen, but their dropout is on: {some_of(noisy, 4)}. "
            "Choose with modes.frozen: eval, or modes.frozen: train."
        )


def _has_dropout(module: nn.Module) -> bool:
    is_dropout = any(word in type(module).__name__ for word in _RANDOM_IN_TRAINING)
    rates = [
        value
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or (is_dropout and name == "p"))
    ]
    return any(rates)
