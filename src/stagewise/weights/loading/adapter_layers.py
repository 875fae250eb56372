"""What Stagewise must know of the layers that PEFT puts into a model, and the wrappers that it puts around one.

A *plain* key or path is the one that the model would have without them. PEFT is imported only where it is in use.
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
_ROUNDING = 0.01  # of a weight's norm, for 16 bits


def _has_peft() -> bool:
    return "peft.tuners" in sys.modules


def is_peft_wrapper(module: nn.Module) -> bool:
    """Whether the module only stands around a model, whose attributes it passes off as its own."""
    if not _has_peft():
        return False
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    return isinstance(module, PeftModel | PeftMixedModel | BaseTuner)


def _inner_path(module: nn.Module) -> str | None:
    """Where a PeftModel keeps the model, or an adaption prompt its attention. None for any other module."""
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
    """From the path of each such module to the path within it, outermost first."""
    modules = model.named_modules(remove_duplicate=False) if _has_peft() else ()
    return {path: inner for path, module in modules if (inner := _inner_path(module))}


def peft_models(model: nn.Module) -> dict[str, Any]:
    """By path."""
    if not _has_peft():
        return {}
    from peft import PeftModel

    return {path: module for path, module in model.named_modules() if isinstance(module, PeftModel)}


def base_within(module: nn.Module) -> nn.Module:
    """The model that a PeftModel stands around, with the adapter's layers. Any other module is its own."""
    return module.get_submodule(_inner_path(module) or "") if _has_peft() else module


def acts_outside_layers(wrapper: Any) -> bool:
    """Whether a PeftModel's adapter is more than layers that could be merged, as a prompt or X-LoRA's router is."""
    from peft.tuners.tuners_utils import BaseTuner

    return not isinstance(wrapper.base_model, BaseTuner) or _inner_path(wrapper) != "base_model.model"


def has_adapter(model: nn.Module) -> bool:
    return bool(adapter_layers(model) or peft_models(model))


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    """By path, the layers that hold one of the model's own together with an adapter for it."""
    if not _has_peft():
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    found: dict[str, Any] = {}
    within = None  # the layer whose own parts are passing by
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not (within and path.startswith(within)):
            found[path], within = module, f"{path}."
    return found


def adapted_parts(model: nn.Module) -> dict[str, Any]:
    """By path, the models that PEFT was applied to."""
    return {
        path: module
        for path, module in model.named_modules()
        if "peft_config" in vars(module) and not is_peft_wrapper(module) and adapter_layers(module)
    }


def plain_path(model: nn.Module, path: str) -> str:
    """The path of a part, or a key, without the wrappers that lie on the way to it."""
    plain = _without_wrappers(path, _wrappers(model))
    return path if plain is None else plain


def plain_keys(model: nn.Module) -> dict[str, str]:
    """From each plain key to the model's own. The adapters' weights have none."""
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
        elif names.isdisjoint(key.split(".")):  # a layer keeps each adapter's weights under that one's name
            found[_WITHIN_LAYER.sub("", plain)] = key
    return found


def _without_wrappers(path: str, wrappers: dict[str, str]) -> str | None:
    """None for what belongs to a wrapper itself, such as a prompt."""
    rest = f"{path}." if path else ""
    for outer, inner in reversed(wrappers.items()):
        prefix = f"{outer}." if outer else ""
        if rest.startswith(f"{prefix}{inner}."):
            rest = prefix + rest.removeprefix(f"{prefix}{inner}.")
        elif rest.startswith(prefix) and rest != prefix:
            return None
    return rest.rstrip(".")


def has_adapter_layers(keys: Collection[str]) -> bool:
    """Whether these are the keys of a model with such layers."""
    return any(".base_layer." in key for key in keys)


def merged_layer(layer: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict of the model's own layer, with the adapter merged in. `weights` replace those that it has now."""
    # A layer that is tied to another keeps views of that one's weights, which PyTorch refuses to copy.
    held = (value for module in layer.modules() for value in tree_leaves(vars(module)))
    views = {id(value): value.detach() for value in held if torch.is_tensor(value) and not value.is_leaf}
    layer = copy.deepcopy(layer, views).cpu()
    layer.load_state_dict(weights, strict=False)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return dict(layer.unload_and_optionally_merge_module(True, False, None).state_dict())
    layer.merge()
    return dict(layer.get_base_layer().state_dict())


def can_be_merged(model: nn.Module) -> bool:
    """Tries one layer of each class."""
    try:
        for layer in {type(layer): layer for layer in adapter_layers(model).values()}.values():
            merged_layer(layer, {})
    except (NotImplementedError, ValueError):
        return False
    return not any(map(acts_outside_layers, peft_models(model).values()))


def without_adapters(model: nn.Module) -> nn.Module:
    """Put the model's own layers back, as they are. Returns the model, or its base if it is a PeftModel."""
    parts = adapted_parts(model)
    for path, layer in adapter_layers(model).items():
        own = getattr(layer, "token_adapter", layer)
        model.set_submodule(path, own.get_base_layer() if hasattr(own, "get_base_layer") else own.original_module)
    for wrapper in peft_models(model).values():
        if not acts_outside_layers(wrapper):
            wrapper.base_model.unload()  # its hooks
    for part in parts.values():
        vars(part).pop("peft_config", None)
    for path in filter(None, reversed(_wrappers(model))):
        model.set_submodule(path, base_within(model.get_submodule(path)))
    return base_within(model)


def follow_new_base(model: nn.Module, loaded: Collection[str]) -> None:
    """After weights were loaded under a fresh adapter: see to it that the adapter changes no output."""
    layers, loaded = adapter_layers(model), set(loaded)
    own_keys = set(plain_keys(model).values()) if layers else set()
    for path, layer in layers.items():
        keys = {f"{path}.{key}" for key in layer.state_dict()}
        if loaded.isdisjoint(keys & own_keys) or not loaded.isdisjoint(keys - own_keys):
            continue
        if hasattr(layer, "modules_to_save"):  # which trains in place of the model's own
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
