"""Loads a PEFT adapter folder into the model's adapter, or merges it into the weights if the model has none."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from stagewise.config.schema.settings import Init
from stagewise.errors import StagewiseError, needs_extra, some_of
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES
from stagewise.tensor_files.reading import read_tensor
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import is_unmerged, weights_in
from stagewise.weights.loading.adapter_layers import (
    adapted_parts,
    adapter_layers,
    base_within,
    can_be_merged,
    has_adapter,
    is_peft_wrapper,
    plain_keys,
)

log = logging.getLogger(__name__)

KEY_PREFIX = "base_model.model."
"""The prefix of every key in a PEFT adapter folder."""
# These settings either do not affect what the weights mean, or are already reflected in their keys.
_IGNORED_SETTINGS = {
    *("auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode"),
    *("modules_to_save", "peft_version", "revision", "target_modules", "task_type"),
}
ONLY_PEFT_LOADS = "is of a kind that only PEFT can load. Let `model` call peft.PeftModel.from_pretrained."
NEEDS_MERGING = (
    "needs the adapter merged into the model's weights, but this kind cannot be merged. Remove that key, and use the "
    "stage's adapter/."
)
_SPLITTING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def is_pretrained(module: nn.Module) -> bool:
    """Whether the module is a Hugging Face model."""
    if is_peft_wrapper(module) or not hasattr(type(module), "save_pretrained"):
        return False
    return hasattr(getattr(module, "config", None), "to_json_string")


def part_to_adapt(model: nn.Module) -> nn.Module:
    """Return the model's only Hugging Face submodel, so that the adapter also fits it alone, or else the model."""
    paths = [path for path, module in model.named_modules() if is_pretrained(module)]
    if paths and all(path.startswith(f"{paths[0]}.") for path in paths[1:]):
        return model.get_submodule(paths[0])
    return model


def add_adapter_layers(part: nn.Module, config: Any, *, in_32_bits: bool = True) -> Any:
    """Add adapter layers in place, and return the PeftModel. `in_32_bits` keeps them float32 on a 16-bit base."""
    import peft

    if not isinstance(config, peft.PeftConfig):
        raise StagewiseError(f"is a {type(config).__name__}, not a PEFT config such as peft.LoraConfig.")
    config.base_model_name_or_path = None
    if config.is_prompt_learning and not (config.task_type and is_pretrained(part)):
        raise StagewiseError(
            "uses prompt learning, which needs a task_type such as CAUSAL_LM, and exactly one Hugging Face model."
        )
    try:
        return peft.get_peft_model(part, config, autocast_adapter_dtype=in_32_bits)
    except ValueError as error:
        raise StagewiseError(f"does not fit the model: {str(error).splitlines()[0]}") from None


def needs_wrapper(wrapper: Any) -> bool:
    """Whether the adapter's layers need their PeftModel in order to be run, saved or merged."""
    is_invoked_by_tokens = bool(getattr(wrapper.active_peft_config, "alora_invocation_tokens", None))
    if is_invoked_by_tokens or "forward" in vars(type(wrapper.base_model)) or not can_be_merged(wrapper):
        return True
    of_base = adapter_weights(base_within(wrapper), "default")  # lacks TinyLoRA's shared vectors, for example
    return of_base is None or len(of_base) < len(adapter_weights(wrapper, "default") or ())


def adapter_weights(part: nn.Module, name: str, state: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Return the adapter's state dict as PEFT saves it; None if some of it is on the PeftModel, as with VeRA."""
    import peft

    try:
        return dict(peft.get_peft_model_state_dict(part, state, adapter_name=name, save_embedding_layers=False))
    except (AttributeError, KeyError, ValueError):  # each kind of adapter fails with a different error
        return None


def saved_config(checkpoint: CheckpointFile, init: Init) -> Any:
    """Return the source's PEFT config, or None if the source is not an adapter."""
    file = checkpoint.path.with_name(ADAPTER_CONFIG) if checkpoint.path.name in ADAPTER_FILES else None
    if init.names_keys or file is None or not file.exists():
        return None
    with needs_extra("is an adapter, which", "language"):
        import peft
    try:
        return peft.PeftConfig.from_peft_type(**json.loads(file.read_bytes()))
    except (KeyError, TypeError, ValueError) as error:
        raise StagewiseError(f"has an {ADAPTER_CONFIG} that PEFT cannot read: {error}") from None


def differing_settings(first: Any, second: Any) -> list[str]:
    """Return the settings in which two PEFT configs differ so that the same weights would act differently."""
    old, new = first.to_dict(), second.to_dict()
    differing = [
        name
        for name in sorted(old.keys() - _IGNORED_SETTINGS)
        if old[name] != new.get(name) and "dropout" not in name and not name.startswith("init_")
    ]
    return differing if splitting_init(old) == splitting_init(new) else [*differing, "init_lora_weights"]


def splitting_init(config: Mapping[str, Any]) -> str | None:
    """Return the initialization method if, like PiSSA, it splits the adapter's initial values off the base weights."""
    init = str(config.get("init_lora_weights")).lower()
    return init if init.startswith(_SPLITTING_INITS) else None


def is_repeated_on_loading(init: str) -> bool:
    """Whether PEFT splits the base in the same way on loading. The other methods are random or need data."""
    return init in ("pissa", "olora")


def refuse_unmerged_adapter(model: nn.Module, checkpoint: CheckpointFile) -> None:
    if is_unmerged(checkpoint) and not has_adapter(model):
        raise StagewiseError(
            "has an adapter that is not merged into its weights, so this model would get nothing that the adapter "
            "learned. To continue training it, make its stage the `parent` and keep its `adapter`. For only the base "
            "weights, name the stage or source that they came from."
        )


def load_adapter(model: nn.Module, checkpoint: CheckpointFile, config: Any, into: str) -> list[str]:
    """Load the adapter, and return the model's keys that changed."""
    try:
        within = model.get_submodule(into)
    except AttributeError:
        raise StagewiseError(f'has into: "{into}", which is not a submodule of the model.') from None
    weights = {key: read_tensor(tensor) for key, tensor in weights_in(checkpoint).tensors.items()}
    parts = adapted_parts(within)
    if len(parts) > 1:
        raise StagewiseError(f"is an adapter, and the model has several: {some_of(parts)}. Choose one with `into`.")
    if parts:
        (part,) = parts.values()
        name = next(iter(part.peft_config))
        if differing := differing_settings(config, part.peft_config[name]):
            raise StagewiseError(f"is an adapter that differs from the model's own in {some_of(differing)}.")
        _load_into_adapter(part, name, weights)
        of_adapter = set(part.state_dict()) - set(plain_keys(part).values())
        return _keys_of(model, part, of_adapter | {key.removeprefix(KEY_PREFIX) for key in weights})
    return _keys_of(model, part_to_adapt(within), _merge(part_to_adapt(within), config, weights))


def _keys_of(model: nn.Module, part: nn.Module, keys: set[str]) -> list[str]:
    path = next(path for path, module in model.named_modules() if module is part)
    return [f"{path}.{key}".lstrip(".") for key in part.state_dict() if key in keys]


def _load_into_adapter(part: Any, name: str, weights: dict[str, Any]) -> None:
    import peft

    given = {key.removeprefix(KEY_PREFIX): value for key, value in weights.items()}
    expected = adapter_weights(part, name)
    if expected is None:
        raise StagewiseError(ONLY_PEFT_LOADS)
    if missing := [key for key in expected if key not in given]:
        raise StagewiseError(f"is an adapter that does not fill {some_of(missing, 4)}.")
    if other := [key for key in expected if expected[key].shape != given[key].shape]:
        raise StagewiseError(f"is an adapter for a model of different sizes: see {some_of(other, 4)}.")
    if unused := [key for key in given if key not in expected and key not in part.state_dict()]:
        raise StagewiseError(f"is an adapter with weights that the model lacks: {some_of(unused, 4)}.")
    peft.set_peft_model_state_dict(part, given, adapter_name=name)


def _merge(part: nn.Module, config: Any, weights: dict[str, Any]) -> set[str]:
    """Merge the adapter into the part, and return the part's keys that changed."""
    trains = {name: parameter.requires_grad for name, parameter in part.named_parameters(remove_duplicate=False)}
    if config.is_prompt_learning or needs_wrapper(wrapper := add_adapter_layers(part, config)):
        raise StagewiseError(ONLY_PEFT_LOADS)
    layers = tuple(f"{path}." for path in adapter_layers(part))
    try:
        _load_into_adapter(part, "default", weights)
        _refuse_tied_layers(part, layers)
    except StagewiseError:
        wrapper.unload()
        raise
    else:
        wrapper.merge_and_unload()
    finally:
        for name, parameter in part.named_parameters(remove_duplicate=False):
            parameter.requires_grad = trains[name]
    log.info("The adapter is merged into the model's weights. To keep training it, give the stage the same `adapter`.")
    return {key for key in part.state_dict() if key.startswith(layers) or KEY_PREFIX + key in weights}


def _refuse_tied_layers(part: nn.Module, layers: tuple[str, ...]) -> None:
    first_names: dict[int, str] = {}
    for name, parameter in part.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name and (first.startswith(layers) or name.startswith(layers)):
            raise StagewiseError(
                f"is an adapter that cannot be merged, as the model ties {first} and {name}. Give the stage the same "
                "`adapter`."
            )
