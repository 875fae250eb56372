"""Applies `adapter`, and makes the merged weights and PEFT's files of a trained one."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from stagewise.checkpoints.stage_entry import SavedAdapter
from stagewise.checkpoints.state_dicts import submodule_state
from stagewise.config.instantiate import build
from stagewise.data.seeds import derive_seed, generators_restored, reseed
from stagewise.errors import StagewiseError, errors_about
from stagewise.plan.stages import Stage
from stagewise.weights.loading import adapter_folders
from stagewise.weights.loading.adapter_layers import adapted_parts, adapter_layers, merged_layer, plain_keys, plain_path
from stagewise.weights.loading.float_types import has_32_bit_weights
from stagewise.weights.sources.repositories import pin_behind

log = logging.getLogger(__name__)

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def adapter_config(stage: Stage) -> Any:
    assert stage.settings.adapter is not None
    return build({"_convert_": "all", **stage.settings.adapter})


def refuse_second_adapter(model: nn.Module, stage: Stage) -> None:
    if stage.settings.adapter and adapter_layers(model):
        raise StagewiseError(f"{stage.where('adapter')} is set, but `model` builds one of its own. Remove either.")


def add_adapter(model: nn.Module, stage: Stage) -> None:
    """Put the stage's adapter into the model and freeze all else, unless it has none or that is done."""
    if not stage.settings.adapter or adapter_layers(model):
        return
    model.requires_grad_(False)
    with generators_restored(), errors_about(stage.where("adapter")):
        reseed(derive_seed(stage.settings.seed, "adapter"))
        part, widens = adapter_folders.part_to_adapt(model), has_32_bit_weights(stage.settings.trainer.precision)
        adapter_folders.add_adapter_layers(part, adapter_config(stage), in_32_bits=widens)
        try:  # now, and not after the last step
            for layer in {type(layer): layer for layer in adapter_layers(model).values()}.values():
                merged_layer(layer, {})
        except (NotImplementedError, ValueError) as error:
            raise StagewiseError(
                f"cannot be merged into the model's weights: {str(error).rstrip('.')}. To train it unmerged, let "
                "`model` name a function that returns peft.get_peft_model(...)."
            ) from None


def merged_weights(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """By plain key, the model's `weights` with its adapters merged in. What they lack is taken from the model."""
    state = {**model.state_dict(), **weights}
    merged = {plain: state[key] for plain, key in plain_keys(model).items()}
    for path, layer in adapter_layers(model).items():
        own = merged_layer(layer, submodule_state(weights, f"{path}."))
        merged.update({f"{plain_path(model, path)}.{key}": value for key, value in own.items()})
    return merged


def saved_adapters(model: nn.Module, weights: Mapping[str, Any], stage: Stage) -> dict[str, SavedAdapter]:
    """By plain path, the adapter in use in each part that has just one."""
    found = {}
    for path, part in adapted_parts(model).items():
        names = {name for layer in adapter_layers(part).values() for name in layer.active_adapters}
        if len(names) == 1:
            (name,) = names
            state = {**part.state_dict(), **submodule_state(weights, f"{path}." if path else "")}
            own = adapter_folders.adapter_weights(part, name, state)
            if own is None:
                log.warning("The stage gets no adapter/, as this kind keeps weights outside the model's layers.")
                continue
            own.update({key: state[key] for key in _trained_beside(part)})
            found[plain_path(model, path)] = SavedAdapter(
                config=_config_text(part.peft_config[name], stage),
                weights={adapter_folders.KEY_PREFIX + key: value for key, value in own.items()},
            )
    return found


def _trained_beside(part: nn.Module) -> list[str]:
    """The keys of the base's tensors that training changes. PEFT loads those too, though it saves only some."""
    state = part.state_dict(keep_vars=True)
    return [
        key
        for key in plain_keys(part).values()
        if (getattr(state[key], "requires_grad", False) and ".original_module." not in key) or key.endswith(_STATISTICS)
    ]


def _config_text(config: Any, stage: Stage) -> str:
    """It names its base model only if the stage has trained on that one's own weights."""
    settings, base = stage.settings, config.base_model_name_or_path
    described = {**config.to_dict(), "inference_mode": True}
    if stage.parent or settings.init or settings.average or settings.zero or settings.continues:
        described.update(base_model_name_or_path=None, revision=None)
    elif base and (pin := pin_behind(base)):
        described.update(base_model_name_or_path=pin["repository"], revision=pin["commit"])
    return json.dumps(described, indent=2, sort_keys=True, default=sorted)
