"""Inspects the layers that PEFT inserts into a model, and the wrappers that it puts around one.

A *plain* key or path is the one that the model would have without them. PEFT is imported only if it is in use.
"""

import copy
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from stagewise.errors import StagewiseError
from stagewise.nested import tree_leaves

_WITHIN_LAYER = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter)\.")
_ROUNDING = 0.01  # rounding error in 16 bits, relative to a weight's norm


def _has_peft() -> bool:
    return "peft.tuners" in sys.modules


def is_peft_wrapper(module: nn.Module) -> bool:
    """Whether the module is a PEFT wrapper, which exposes the wrapped model's attributes as its own."""
    if not _has_peft():
        return False
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    return isinstance(module, PeftModel | PeftMixedModel | BaseTuner)


def _inner_path(module: nn.Module) -> str | None:
    """Return the path of the module that a PeftModel or an adaption prompt wraps, or None for any other module."""
    from peft import PeftMixedModel, PeftModel, XLoraModel
    from peft.tuners.adaption_prompt.layer import AdaptedAttention, AdaptedAttentionGPT

    if isinstance(module, AdaptedAttention | AdaptedAttentionGPT):
        return "model"
    if not isinstance(module, PeftModel | PeftMixedModel):
        return None
    if hasattr(module, "prompt_encoder") and module.active_peft_config.is_prompt_learning:
        return "base_model"
    return "base_model.lora_model.model" if isinstance(module.base_model, XLoraModel) else "base_model.model"


def _wrappers(model: nn.Module) -> dict[str, str]:
    """Map each wrapper's path to the relative path of the module that it wraps, outermost first."""
    modules = model.named_modules(remove_duplicate=False) if _has_peft() else ()
    return {path: inner for path, module in modules if (inner := _inner_path(module))}


def peft_models(model: nn.Module) -> dict[str, Any]:
    if not _has_peft():
        return {}
    from peft import PeftModel

    return {path: module for path, module in model.named_modules() if isinstance(module, PeftModel)}


def base_within(module: nn.Module) -> nn.Module:
    """Return the model inside a PeftModel, with its adapter layers. Any other module is returned as it is."""
    return module.get_submodule(_inner_path(module) or "") if _has_peft() else module


def acts_outside_layers(wrapper: Any) -> bool:
    """Whether a PeftModel's adapter has parts outside its layers, such as a prompt or X-LoRA's router."""
    from peft.tuners.tuners_utils import BaseTuner

    return not isinstance(wrapper.base_model, BaseTuner) or _inner_path(wrapper) != "base_model.model"


def has_adapter(model: nn.Module) -> bool:
    return bool(adapter_layers(model) or peft_models(model))


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    """Return, by path, the PEFT layers that wrap one of the model's layers together with its adapter."""
    if not _has_peft():
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    found: dict[str, Any] = {}
    within = None  # the prefix of the last layer found, whose submodules are skipped
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not (within and path.startswith(within)):
            found[path], within = module, f"{path}."
    return found


def adapted_parts(model: nn.Module) -> dict[str, Any]:
    """Return, by path, the models that PEFT was applied to."""
    return {
        path: module
        for path, module in model.named_modules()
        if "peft_config" in vars(module) and not is_peft_wrapper(module) and adapter_layers(module)
    }


def plain_path(model: nn.Module, path: str) -> str:
    """Return a module path or key without its PEFT wrappers."""
    plain = _without_wrappers(path, _wrappers(model))
    return path if plain is None else plain


def plain_keys(model: nn.Module) -> dict[str, str]:
    """Map each plain key to the model's actual key. Adapter weights have no plain key."""
    layers, wrappers = tuple(f"{path}." for path in adapter_layers(model)), _wrappers(model)
    names = {
        name for part in (*adapted_parts(model).values(), *peft_models(model).values()) for name in part.peft_config
    }
    found = {}
    for key in model.state_dict(keep_vars=True):
        if (plain := _without_wrappers(key, wrappers)) is None:
            continue
        if not key.startswith(layers):
            found[plain] = key
        elif names.isdisjoint(key.split(".")):  # an adapter's keys contain its name
            found[_WITHIN_LAYER.sub("", plain)] = key
    return found


def _without_wrappers(path: str, wrappers: dict[str, str]) -> str | None:
    """Strip the wrappers from a path. Return None for what belongs to a wrapper itself, such as a prompt."""
    rest = f"{path}." if path else ""
    for outer, inner in reversed(wrappers.items()):
        prefix = f"{outer}." if outer else ""
        if rest.startswith(f"{prefix}{inner}."):
            rest = prefix + rest.removeprefix(f"{prefix}{inner}.")
        elif rest.startswith(prefix) and rest != prefix:
            return None
    return rest.rstrip(".")


def has_adapter_layers(keys: Collection[str]) -> bool:
    """Whether these are the keys of a model with PEFT layers."""
    return any(".base_layer." in key for key in keys)


def merged_layer(layer: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base layer's state dict with the adapter merged in. `weights` override the current weights."""
    # A tied layer holds views of another layer's weights, which deepcopy cannot copy.
    held = (value for module in layer.modules() for value in tree_leaves(vars(module)))
    views = {id(value): value.detach() for value in held if torch.is_tensor(value) and not value.is_leaf}
    layer = copy.deepcopy(layer, views).cpu()
    layer.load_state_dict(weights, strict=False)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return dict(layer.unload_and_optionally_merge_module(True, False, None).state_dict())
    layer.merge()
    return dict(layer.get_base_layer().state_dict())


def can_be_merged(model: nn.Module) -> bool:
    """Whether the adapters can be merged, judging by one layer of each class."""
    try:
        for layer in {type(layer): layer for layer in adapter_layers(model).values()}.values():
            merged_layer(layer, {})
    except (NotImplementedError, ValueError):
        return False
    return not any(map(acts_outside_layers, peft_models(model).values()))


def without_adapters(model: nn.Module) -> nn.Module:
    """Restore the model's original layers, without merging. Return the model, or its base if it is a PeftModel."""
    parts = adapted_parts(model)
    for path, layer in adapter_layers(model).items():
        own = getattr(layer, "token_adapter", layer)
        model.set_submodule(path, own.get_base_layer() if hasattr(own, "get_base_layer") else own.original_module)
    for wrapper in peft_models(model).values():
        if not acts_outside_layers(wrapper):
            wrapper.base_model.unload()  # removes its hooks
    for part in parts.values():
        vars(part).pop("peft_config", None)
    for path in filter(None, reversed(_wrappers(model))):
        model.set_submodule(path, base_within(model.get_submodule(path)))
    return base_within(model)


def keep_adapter_neutral(model: nn.Module, loaded: Collection[str]) -> None:
    """After base weights were loaded under an untrained adapter, ensure that the adapter changes no output."""
    layers, loaded = adapter_layers(model), set(loaded)
    own_keys = set(plain_keys(model).values()) if layers else set()
    for path, layer in layers.items():
        keys = {f"{path}.{key}" for key in layer.state_dict()}
        if loaded.isdisjoint(keys & own_keys) or not loaded.isdisjoint(keys - own_keys):
            continue
        if hasattr(layer, "modules_to_save"):  # copies that are trained in place of the original
            for trained in layer.modules_to_save.values():
                trained.load_state_dict(layer.original_module.state_dict())
        elif not _starts_at_random(model) and _changes_weights(layer):
            raise StagewiseError(
                f"The adapter of {path} was made for the weights that the model is built with, and would change those "
                "that were loaded. Let `model` build the model without it, and name it under `adapter`."
            )


def _starts_at_random(model: nn.Module) -> bool:
    """Whether the user has asked for an adapter that changes the outputs from the start."""
    configs = [config for part in adapted_parts(model).values() for config in part.peft_config.values()]
    return any(
        value is False for config in configs for name, value in vars(config).items() if re.match("init_.*weight", name)
    )


def _changes_weights(layer: Any) -> bool:
    own = {_WITHIN_LAYER.sub("", f".{key}")[1:]: value for key, value in layer.state_dict().items()}
    for key, merged in merged_layer(layer, {}).items():
        if torch.is_tensor(merged) and merged.is_floating_point() and key in own:
            before = own[key].cpu().float()
            if (merged.float() - before).norm() > before.norm() * (_ROUNDING if merged.itemsize < 4 else 1e-4):
                return True
    return False
