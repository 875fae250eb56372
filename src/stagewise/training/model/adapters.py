"""Applies `adapter`, and produces the merged weights and PEFT files of a trained adapter."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from stagewise.checkpoints.stage_entry import ENTRY_KEY, MERGED_KEY, SavedAdapter
from stagewise.checkpoints.state_dicts import result_weights, submodule_state
from stagewise.config.instantiate import build
from stagewise.data.seeds import derive_seed, generators_restored, reseed
from stagewise.errors import StagewiseError, errors_about
from stagewise.plan.stages import Stage
from stagewise.training.model.train_module import user_model
from stagewise.weights.loading import adapter_folders
from stagewise.weights.loading.adapter_layers import (
    acts_outside_layers,
    adapted_parts,
    adapter_layers,
    base_within,
    can_be_merged,
    has_adapter,
    merged_layer,
    peft_models,
    plain_keys,
    plain_path,
)
from stagewise.weights.loading.float_types import has_32_bit_weights
from stagewise.weights.loading.matching import untied_pair
from stagewise.weights.sources.repositories import pin_of_folder

log = logging.getLogger(__name__)

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def adapter_config(stage: Stage) -> Any:
    assert stage.settings.adapter is not None
    return build({"_convert_": "all", **stage.settings.adapter})


def refuse_second_adapter(model: nn.Module, stage: Stage) -> None:
    if stage.settings.adapter and has_adapter(model):
        raise StagewiseError(f"{stage.where('adapter')} is set, but `model` builds one of its own. Remove either.")


def add_adapter(module: LightningModule, stage: Stage, saved: Collection[str] = ()) -> None:
    """Add the stage's adapter to the model and freeze the rest. Does nothing without an adapter, or if it is added.

    If the adapter type needs its PeftModel, that replaces the adapted part, which may be the whole model. `saved` has
    the keys that will be loaded; they show whether an earlier release saved such an adapter without its PeftModel.
    """
    wrapper = _add_layers(user_model(module), stage)
    if wrapper is None or (saved and not any("base_model." in key for key in saved)):
        return
    where, part = stage.where("adapter"), base_within(wrapper)
    if part is module:
        raise StagewiseError(
            f"{where} is of a kind that works only within a PeftModel, which cannot wrap a LightningModule. "
            "Let the module wrap its network with peft.get_peft_model, and remove `adapter`."
        )
    if stage.settings.is_sharded:
        raise StagewiseError(
            f"{where} is of a kind that works only within a PeftModel, which fsdp cannot shard. Use ddp or zero."
        )
    for path in [path for path, found in module.named_modules(remove_duplicate=False) if found is part]:
        module.set_submodule(path, wrapper)


def add_adapter_to_fill(model: nn.Module, stage: Stage, where: str) -> None:
    """Add the stage's adapter, so that the PEFT folder named at `where` can be loaded into it."""
    if _add_layers(model, stage) is not None:
        raise StagewiseError(f"{where} {adapter_folders.ONLY_PEFT_LOADS}")


def _add_layers(model: nn.Module, stage: Stage) -> Any:
    """Add the adapter's layers. Return the PeftModel if the adapter needs it, and otherwise None."""
    if not stage.settings.adapter or has_adapter(model):
        return None
    model.requires_grad_(False)
    with generators_restored(), errors_about(stage.where("adapter")):
        reseed(derive_seed(stage.settings.seed, "adapter"))
        part, widens = adapter_folders.part_to_adapt(model), has_32_bit_weights(stage.settings.trainer.precision)
        config = adapter_config(stage)
        if getattr(config, "use_trainable_adapters", False):
            raise StagewiseError(
                "trains X-LoRA's experts, which PEFT's files leave out. Remove use_trainable_adapters, or let `model` "
                "name a function that returns peft.get_peft_model(...)."
            )
        wrapper = adapter_folders.add_adapter_layers(part, config, in_32_bits=widens)
        return wrapper if adapter_folders.needs_wrapper(wrapper) else None


def refuse_exports_without_adapter(model: nn.Module, stage: Stage) -> None:
    """Raise before training if `export` needs merged weights, and the adapter cannot be merged."""
    export = stage.settings.export
    for path, wrapper in peft_models(model).items():
        is_within = f"{export.submodule or ''}".rstrip(".").startswith(f"{path}." if path else "")
        key = "tokenizer" if export.tokenizer else "submodule" if export.submodule and is_within else None
        if key and not can_be_merged(wrapper):
            raise StagewiseError(f"{stage.where('export', key)} {adapter_folders.NEEDS_MERGING}")


def merged_weights(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return `weights` with the adapters merged in, under the base model's keys. Missing ones come from the model."""
    if any(map(acts_outside_layers, peft_models(model).values())):
        raise ValueError("it does more than change weights")
    state = {**model.state_dict(), **weights}
    merged = {plain: state[key] for plain, key in plain_keys(model).items()}
    for path, layer in adapter_layers(model).items():
        own = merged_layer(layer, submodule_state(weights, f"{path}."))
        merged.update({f"{plain_path(model, path)}.{key}": value for key, value in own.items()})
    return merged


def take_adapter_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load the adapter's weights into the model, as PEFT reads some from there and runs a prompt encoder to save it."""
    if peft_models(model):
        of_adapters = (model.state_dict().keys() - plain_keys(model).values()) & weights.keys()
        model.eval().load_state_dict({key: weights[key] for key in of_adapters}, strict=False)


def saved_adapters(model: nn.Module, weights: Mapping[str, Any], stage: Stage) -> dict[str, SavedAdapter]:
    """Return the active adapter of each part that has exactly one, by its path in the base model."""
    found, wrappers = {}, peft_models(model)
    bases = [base_within(wrapper) for wrapper in wrappers.values()]
    in_place = {path: part for path, part in adapted_parts(model).items() if part not in bases}
    for path, part in {**wrappers, **in_place}.items():
        if len(names := _names_in_use(part)) != 1:
            continue
        (name,) = names
        state = {**part.state_dict(), **submodule_state(weights, f"{path}." if path else "")}
        own = adapter_folders.adapter_weights(part, name, state)
        if own is None:
            log.warning("The stage gets no adapter/, as this adapter type keeps weights outside the model's layers.")
            continue
        own.update({key: state[key] for key in _trained_base_keys(part)})
        prefix = "" if path in wrappers else adapter_folders.KEY_PREFIX
        found[plain_path(model, path)] = SavedAdapter(
            config=_config_text(part.peft_config[name], stage),
            weights={prefix + key: value.detach().cpu() for key, value in own.items()},
            is_wrapped=path in wrappers,
        )
    return found


def _names_in_use(part: Any) -> set[str]:
    if "" in peft_models(part) and acts_outside_layers(part):
        return {part.active_adapter}
    return {name for layer in adapter_layers(part).values() for name in layer.active_adapters}


def _trained_base_keys(part: nn.Module) -> list[str]:
    """Return the keys of the base model's tensors that training changes. PEFT loads these, but saves only some."""
    state = part.state_dict(keep_vars=True)
    return [
        key
        for key in plain_keys(part).values()
        if (getattr(state[key], "requires_grad", False) and ".original_module." not in key) or key.endswith(_STATISTICS)
    ]


def _config_text(config: Any, stage: Stage) -> str:
    """Return the adapter's config as JSON. It names the base model only if the stage used its original weights."""
    settings, base = stage.settings, config.base_model_name_or_path
    described = {**config.to_dict(), "inference_mode": True}
    if stage.parent or settings.init or settings.average or settings.zero or settings.continues:
        described.update(base_model_name_or_path=None, revision=None)
    elif base and (pin := pin_of_folder(base)):
        described.update(base_model_name_or_path=pin["repository"], revision=pin["commit"])
    return json.dumps(described, indent=2, sort_keys=True, default=sorted)


def with_merged_adapters(checkpoint: dict[str, Any], model: nn.Module, stage: Stage) -> dict[str, Any]:
    """Return the checkpoint with all that is needed to use its adapters without the model's code."""
    entry = dict(checkpoint[ENTRY_KEY])
    weights = submodule_state(result_weights(checkpoint), entry["model_prefix"])
    take_adapter_weights(model, weights)
    entry["adapters"] = saved_adapters(model, weights, stage)
    try:
        merged = merged_weights(model, weights)
    except (RuntimeError, ValueError) as error:
        log.warning("The stage gets no merged weights, as its adapter cannot be merged into the model's: %s", error)
        return {**checkpoint, ENTRY_KEY: entry}
    state = model.state_dict(keep_vars=True)
    if pair := untied_pair(merged, {plain: state[key] for plain, key in plain_keys(model).items()}):
        for path, part in entry["pretrained"].items():
            if all(key.startswith(path) for key in pair):  # or `from_pretrained` would tie them again
                config = {**json.loads(part["files"]["config.json"]), "tie_word_embeddings": False}
                part["files"]["config.json"] = json.dumps(config, indent=2)
    return {**checkpoint, ENTRY_KEY: entry, MERGED_KEY: merged}
