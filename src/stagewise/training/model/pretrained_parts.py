"""Describes the Hugging Face models within a model, so that a rule can export them without the user's code."""

import json
from typing import Any

from torch import nn

from stagewise.checkpoints.stage_entry import SavedPretrained
from stagewise.training.lightning.caches import caches_as_built
from stagewise.weights.loading.adapter_folders import is_pretrained
from stagewise.weights.loading.adapter_layers import acts_outside_layers, adapter_layers, peft_models, plain_path


def pretrained_parts(model: nn.Module) -> dict[str, SavedPretrained]:
    """Describe each Hugging Face model, by the path that it would have without adapters."""
    prompted = {part for one in peft_models(model).values() if acts_outside_layers(one) for part in one.modules()}
    with caches_as_built(model):
        return {
            plain_path(model, path): _described(part, has_adapter=part in prompted or bool(adapter_layers(part)))
            for path, part in model.named_modules()
            if is_pretrained(part)
        }


def _described(part: Any, *, has_adapter: bool) -> SavedPretrained:
    model_class = _class_to_open_with(part)
    config = {**json.loads(part.config.to_json_string()), "architectures": [(model_class or type(part)).__name__]}
    if model_class:  # the config may still have the dtype of the original files
        config["dtype"] = str(part.dtype).removeprefix("torch.")
    files = {"config.json": json.dumps(config, indent=2)}
    if generation := getattr(part, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string()
    return SavedPretrained(
        files=files,
        model_class=f"{model_class.__module__}:{model_class.__qualname__}" if model_class else None,
        origin=str(getattr(part.config, "name_or_path", "")),
        has_adapter=has_adapter,
    )


def _class_to_open_with(part: Any) -> type | None:
    """Return the transformers model class that the part extends, or else its own class; None outside transformers."""
    of_library = [base for base in type(part).__mro__ if base.__module__.startswith("transformers.")]
    for base in of_library:
        if base.__module__.startswith("transformers.models.") and not base.__name__.endswith("PreTrainedModel"):
            return base
    return type(part) if of_library else None
