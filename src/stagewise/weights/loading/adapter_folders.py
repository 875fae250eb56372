"""Loads a folder of PEFT's: into the model's adapter if it has one, and else into its weights."""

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
"""What stands before each key in such a folder."""
# These do not decide what the weights mean, or show in their keys.
_INCIDENTAL = {
    *("auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode"),
    *("modules_to_save", "peft_version", "revision", "target_modules", "task_type"),
}
ONLY_PEFT_LOADS = "is of a kind that only PEFT can load. Let `model` call peft.PeftModel.from_pretrained."
NEEDS_MERGING = (
    "needs the adapter merged into the model's weights, which this kind cannot be. Remove that key, and use the "
    "stage's adapter/."
)
_SPLITTING = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def is_pretrained(module: nn.Module) -> bool:
    """Whether the module is a model of Hugging Face's."""
    if is_peft_wrapper(module) or not hasattr(type(module), "save_pretrained"):
        return False
    return hasattr(getattr(module, "config", None), "to_json_string")


def part_to_adapt(model: nn.Module) -> nn.Module:
    """The one model of Hugging Face's within the model, so that the adapter also fits that alone; or else the whole."""
    paths = [path for path, module in model.named_modules() if is_pretrained(module)]
    if paths and all(path.startswith(f"{paths[0]}.") for path in paths[1:]):
        return model.get_submodule(paths[0])
    return model


def add_adapter_layers(part: nn.Module, config: Any, *, in_32_bits: bool = True) -> Any:
    """Change the part in place. Returns the PeftModel around it. `in_32_bits` holds also on a base of 16."""
    import peft

    if not isinstance(config, peft.PeftConfig):
        raise StagewiseError(f"is a {type(config).__name__}, which is no config of PEFT's, such as peft.LoraConfig.")
    config.base_model_name_or_path = None
    if config.is_prompt_learning and not (config.task_type and is_pretrained(part)):
        raise StagewiseError(
            "is a kind of prompt, which needs a task_type such as CAUSAL_LM, and one model of Hugging Face's."
        )
    try:
        return peft.get_peft_model(part, config, autocast_adapter_dtype=in_32_bits)
    except ValueError as error:
        raise StagewiseError(f"does not fit the model: {str(error).splitlines()[0]}") from None


def needs_wrapper(wrapper: Any) -> bool:
    """Whether the layers that a PeftModel has put into its base cannot be run, saved or merged without it."""
    is_invoked_by_tokens = bool(getattr(wrapper.active_peft_config, "alora_invocation_tokens", None))
    if is_invoked_by_tokens or "forward" in vars(type(wrapper.base_model)) or not can_be_merged(wrapper):
        return True
    of_base = adapter_weights(base_within(wrapper), "default")  # which lacks TinyLoRA's shared vectors, for one
    return of_base is None or len(of_base) < len(adapter_weights(wrapper, "default") or ())


def adapter_weights(part: nn.Module, name: str, state: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """What PEFT saves of the part's adapter. None for a kind that keeps some of that on its PeftModel, as VeRA does."""
    import peft

    try:
        return dict(peft.get_peft_model_state_dict(part, state, adapter_name=name, save_embedding_layers=False))
    except (AttributeError, KeyError, ValueError):  # each kind misses them in its own way
        return None


def saved_config(checkpoint: CheckpointFile, init: Init) -> Any:
    """PEFT's config of the source; None unless that is an adapter."""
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
    """Those by which two configs give the same weights another meaning."""
    old, new = first.to_dict(), second.to_dict()
    differing = [
        name
        for name in sorted(old.keys() - _INCIDENTAL)
        if old[name] != new.get(name) and "dropout" not in name and not name.startswith("init_")
    ]
    return differing if splitting_init(old) == splitting_init(new) else [*differing, "init_lora_weights"]


def splitting_init(config: Mapping[str, Any]) -> str | None:
    """The initialization, if it is one like PiSSA, which takes the adapter's first values out of the base's weights."""
    init = str(config.get("init_lora_weights")).lower()
    return init if init.startswith(_SPLITTING) else None


def is_repeated_on_loading(init: str) -> bool:
    """Whether PEFT splits the base in the same way again. The others draw random numbers, or need data."""
    return init in ("pissa", "olora")


def refuse_base_alone(model: nn.Module, checkpoint: CheckpointFile) -> None:
    if is_unmerged(checkpoint) and not has_adapter(model):
        raise StagewiseError(
            "has an adapter that is not merged into its weights, so this model would get nothing of what that has "
            "learned. To train it on, make its stage the `parent` and keep its `adapter`. For the weights under it, "
            "name the stage or source that they came from."
        )


def load_adapter(model: nn.Module, checkpoint: CheckpointFile, config: Any, into: str) -> list[str]:
    """Returns the model's keys that have changed."""
    try:
        within = model.get_submodule(into)
    except AttributeError:
        raise StagewiseError(f'has into: "{into}", which is no part of the model.') from None
    weights = {key: read_tensor(tensor) for key, tensor in weights_in(checkpoint).tensors.items()}
    parts = adapted_parts(within)
    if len(parts) > 1:
        raise StagewiseError(f"is an adapter, and the model has several: {some_of(parts)}. Choose one with `into`.")
    if parts:
        (part,) = parts.values()
        name = next(iter(part.peft_config))
        if differing := differing_settings(config, part.peft_config[name]):
            raise StagewiseError(f"is an adapter that differs from the model's own in {some_of(differing)}.")
        _fill(part, name, weights)
        of_adapter = set(part.state_dict()) - set(plain_keys(part).values())
        return _keys_of(model, part, of_adapter | {key.removeprefix(KEY_PREFIX) for key in weights})
    return _keys_of(model, part_to_adapt(within), _merge(part_to_adapt(within), config, weights))


def _keys_of(model: nn.Module, part: nn.Module, keys: set[str]) -> list[str]:
    path = next(path for path, module in model.named_modules() if module is part)
    return [f"{path}.{key}".lstrip(".") for key in part.state_dict() if key in keys]


def _fill(part: Any, name: str, weights: dict[str, Any]) -> None:
    import peft

    given = {key.removeprefix(KEY_PREFIX): value for key, value in weights.items()}
    expected = adapter_weights(part, name)
    if expected is None:
        raise StagewiseError(ONLY_PEFT_LOADS)
    if missing := [key for key in expected if key not in given]:
        raise StagewiseError(f"is an adapter that does not fill {some_of(missing, 4)}.")
    if other := [key for key in expected if expected[key].shape != given[key].shape]:
        raise StagewiseError(f"is an adapter for a model of other sizes, as {some_of(other, 4)} show.")
    if unused := [key for key in given if key not in expected and key not in part.state_dict()]:
        raise StagewiseError(f"is an adapter for more than the model has: {some_of(unused, 4)}.")
    peft.set_peft_model_state_dict(part, given, adapter_name=name)


def _merge(part: nn.Module, config: Any, weights: dict[str, Any]) -> set[str]:
    """Returns the part's keys that have changed."""
    trains = {name: parameter.requires_grad for name, parameter in part.named_parameters(remove_duplicate=False)}
    if config.is_prompt_learning or needs_wrapper(wrapper := add_adapter_layers(part, config)):
        raise StagewiseError(ONLY_PEFT_LOADS)
    layers = tuple(f"{path}." for path in adapter_layers(part))
    try:
        _fill(part, "default", weights)
        _refuse_tied_layers(part, layers)
    except StagewiseError:
        wrapper.unload()
        raise
    else:
        wrapper.merge_and_unload()
    finally:
        for name, parameter in part.named_parameters(remove_duplicate=False):
            parameter.requires_grad = trains[name]
    log.info("The adapter is merged into the model's weights. To train it on, give the stage an equal `adapter`.")
    return {key for key in part.state_dict() if key.startswith(layers) or KEY_PREFIX + key in weights}


def _refuse_tied_layers(part: nn.Module, layers: tuple[str, ...]) -> None:
    first_names: dict[int, str] = {}
    for name, parameter in part.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name and (first.startswith(layers) or name.startswith(layers)):
            raise StagewiseError(
                f"is an adapter that cannot be merged, as the model ties {first} and {name}. Give the stage an equal "
                "`adapter`."
            )
