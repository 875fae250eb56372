"""Applies `trainable`, `frozen` and `modes`: which parameters train, and which modules are in train mode."""

import inspect
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.parameter import is_lazy

from stagewise.config.schema.settings import Settings
from stagewise.errors import ConfigError
from stagewise.patches import of_torch
from stagewise.plan.stages import Stage
from stagewise.weights.loading.adapter_folders import is_pretrained
from stagewise.weights.loading.adapter_layers import base_within, peft_models
from stagewise.weights.loading.float_types import has_32_bit_weights, narrow_weights, widen
from stagewise.weights.loading.matching import matching_keys, unmatched

log = logging.getLogger(__name__)

_LOADERS = ("transformers.", "peft.", "diffusers.", "huggingface_hub.", "stagewise.evaluation.")
# For each module that was put into eval mode: whether the user's code did that, rather than one of those packages.
_eval_set_by_user: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def freeze(model: nn.Module, stage: Stage) -> list[nn.Module]:
    """Set which parameters train, and upcast 16-bit weights if the precision requires it.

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
    """Return the ids of the tensors that the section's patterns match. A tied tensor matches by any of its names."""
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


def frozen_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return each module whose parameters are all frozen, and all of its submodules, by name."""
    found = {}
    for name, module in model.named_modules():
        parameters = list(module.parameters())
        within_frozen = bool(name) and name.rpartition(".")[0] in found
        if within_frozen or (parameters and not any(parameter.requires_grad for parameter in parameters)):
            found[name] = module
    return found


def apply_modes(model: nn.Module, settings: Settings) -> list[nn.Module]:
    """Set each module's mode as `modes` asks. Return the modules that must stay in eval mode, whatever a hook does."""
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


def noting_eval_calls() -> AbstractContextManager[None]:
    """Context that records who calls `eval()`. The mode alone cannot tell a teacher from a model to fine-tune."""
    return of_torch.observing_eval_calls(_note_eval_call)


def _note_eval_call(module: nn.Module) -> None:
    _eval_set_by_user[module] = not _is_called_by_loader()


def _is_called_by_loader() -> bool:
    frame = inspect.currentframe()
    # The last is the wrapper of a `train` that is decorated with `torch.no_grad`.
    skipped_frames = ("_is_called_by_loader", "_note_eval_call", "train", "eval", "decorate_context")
    while frame and frame.f_code.co_name in skipped_frames:
        frame = frame.f_back
    return frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_LOADERS)


def train_pretrained_parts(model: nn.Module, settings: Settings) -> None:
    """Put each trained part that `from_pretrained` left in eval mode into train mode, with its submodules.

    Call this once the optimizers are built: a teacher often requires gradients, and differs only in being in no
    optimizer.
    """
    if settings.modes.trainable:
        return
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if isinstance(model, LightningModule) and not (settings.optimizer or settings.optimizers):
        groups = [group for optimizer in model.trainer.optimizers for group in optimizer.param_groups]
        trained &= {parameter for group in groups for parameter in group["params"]}
    chosen = [module for module in model.modules() if not module.training and _eval_set_by_user.get(module)]
    around = {base_within(wrapper): wrapper for wrapper in peft_models(model).values()}  # which may hold a prompt
    for part in model.modules():
        is_left_by_loader = not part.training and not _eval_set_by_user.get(part, not is_pretrained(part))
        if is_left_by_loader and not trained.isdisjoint(around.get(part, part).parameters()):
            part.train()
    keep_in_eval(chosen)
