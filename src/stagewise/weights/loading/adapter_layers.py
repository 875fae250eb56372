"""What Stagewise must know of the layers that PEFT puts into a model.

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

_WRAPPED = "base_model.model."  # where a PeftModel keeps the model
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
    """The path of a part, or a key, without the PeftModels that lie on the way to it."""
    rest, plain, module = f"{path}." if path else "", "", model
    while rest:
        if is_peft_wrapper(module) and rest.startswith(_WRAPPED):
            rest, module = rest.removeprefix(_WRAPPED), module.get_submodule(_WRAPPED.rstrip("."))
            continue
        name, _, rest = rest.partition(".")
        plain += f"{name}."
        if (child := dict(module.named_children()).get(name)) is None:
            break
        module = child
    return (plain + rest).rstrip(".")


def plain_keys(model: nn.Module) -> dict[str, str]:
    """From each plain key to the model's own. The adapters' weights have none."""
    keys = list(model.state_dict(keep_vars=True))
    layers = tuple(f"{path}." for path in adapter_layers(model))
    if not layers:
        return {key: key for key in keys}
    names = {name for part in adapted_parts(model).values() for name in part.peft_config}
    found = {}
    for key in keys:
        if not key.startswith(layers):
            found[plain_path(model, key)] = key
        elif names.isdisjoint(key.split(".")):  # a layer keeps each adapter's weights under that one's name
            found[_WITHIN_LAYER.sub("", plain_path(model, key))] = key
    return found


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


def remove_adapters(model: nn.Module) -> None:
    """Put the model's own layers back, as they are."""
    parts = adapted_parts(model)
    for path, layer in adapter_layers(model).items():
        own = getattr(layer, "token_adapter", layer)
        model.set_submodule(path, own.get_base_layer() if hasattr(own, "get_base_layer") else own.original_module)
    for part in parts.values():
        del part.peft_config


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
