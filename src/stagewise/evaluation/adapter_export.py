"""Writes a stage's adapter/ folder, and checks that PEFT rebuilds the trained model from it and the base."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stagewise.checkpoints.stage_entry import EMA_KEY
from stagewise.evaluation.export_check import ExportCheck, part_at
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.tensor_files.reading import read_tensor
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.formats import safetensors_writer
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.weight_entries import (
    is_unmerged,
    parts_in,
    plain_name,
    raw_entry,
    uncompiled,
    weights_in,
)
from stagewise.weights.loading.adapter_folders import KEY_PREFIX, is_repeated_on_loading, splitting_init
from stagewise.weights.loading.adapter_layers import base_within, plain_keys, without_adapters
from stagewise.weights.pretrained_folders import DoesNotOpen, PretrainedPart, open_origin

log = logging.getLogger(__name__)

Tensors = dict[str, StoredTensor]


def write_adapter(job: JobContext, checkpoint: CheckpointFile, check: ExportCheck, part: PretrainedPart | None) -> None:
    """Write and check adapter/. `part` is the model in huggingface/, if that folder exists."""
    adapters = parts_in(checkpoint, "adapters")
    path = next(iter(adapters)) if len(adapters) == 1 else (job.stage.settings.export.submodule or "").rstrip(".")
    if path not in adapters:
        if adapters:
            log.warning("The model has several adapters. For adapter/, set export.submodule to one adapted part.")
        return
    weights_key = EMA_KEY if raw_entry(checkpoint).get("exports_ema") else "state_dict"
    trained = _of_peft_model(path, weights_in(checkpoint, weights_key).tensors, _is_wrapped(checkpoint, path))
    if is_unmerged(checkpoint) and (described := parts_in(checkpoint, "pretrained").get(path)):
        part = PretrainedPart(path, described)
    config = json.loads(adapters[path]["config"])
    weights = {uncompiled(key): value for key, value in adapters[path]["weights"].items()}
    of_base = _saved_by_earlier_stages(job, path) & trained.keys()
    if (init := splitting_init(config)) and not is_repeated_on_loading(init):
        config["init_lora_weights"] = True
        of_base |= {key for key in trained if ".base_layer." in key}
    weights.update({key: trained[key] for key in of_base})
    with atomic.new_folder(job.folder.adapter) as folder:
        atomic.write_text(folder / ADAPTER_CONFIG, json.dumps(config, indent=2, sort_keys=True))
        safetensors_writer.write_file(weights, folder / ADAPTER_FILES[0], {}, None)
        if not (part and part.path == path and _complete_on_origin(folder, weights, trained, part, check)):
            _check_on_rebuilt_model(folder, weights, trained, path, check)
    log.info("PeftModel.from_pretrained takes %s.", job.folder.adapter)


def _is_wrapped(checkpoint: CheckpointFile, path: str) -> bool:
    return bool(parts_in(checkpoint, "adapters")[path].get("is_wrapped"))


def _of_peft_model(path: str, tensors: Mapping[str, StoredTensor], is_wrapped: bool) -> Tensors:
    prefix = f"{path}." if path else ""
    name, added = (uncompiled, "") if is_wrapped else (plain_name, KEY_PREFIX)
    return {added + name(key).removeprefix(prefix): one for key, one in tensors.items() if name(key).startswith(prefix)}


def _saved_by_earlier_stages(job: JobContext, path: str) -> set[str]:
    """Return the keys in earlier stages' adapters: weights that trained with the adapter then may be frozen now."""
    keys: set[str] = set()
    for fingerprint in reversed(job.stage.earlier):
        result = job.store.folder(fingerprint).final_checkpoint()
        if not (adapter := result and parts_in(open_checkpoint(result), "adapters").get(path)):
            break
        keys.update(map(uncompiled, adapter["weights"]))
    return keys


def _complete_on_origin(
    folder: Path, weights: Tensors, trained: Tensors, part: PretrainedPart, check: ExportCheck
) -> bool:
    """Add what the original model's files lack, such as new tokens, and check. Return False if they are gone."""
    if (origin := open_origin(part)) is None:
        return False
    lacking, wrapper = origin.lacking, _with_adapter(origin.model, folder)
    own_keys = plain_keys(wrapper)
    differing = _differing(wrapper, trained, weights)
    outside_layers = [key for plain, key in own_keys.items() if key.endswith(f".{plain}") and plain not in lacking]
    names_origin = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    if not names_origin and 2 * len(differing.intersection(outside_layers)) > len(outside_layers):
        # its base is an earlier stage's result, not the original
        _load(wrapper, {key: trained[key] for key in differing})
    elif added := (differing | {own_keys.get(key) for key in lacking}) & (trained.keys() - weights.keys()):
        added_weights = {key: value for key, value in trained.items() if key in added}
        safetensors_writer.write_file({**weights, **added_weights}, folder / ADAPTER_FILES[0], {}, None)
        del origin, wrapper
        again = open_origin(part)
        assert again is not None
        wrapper = _with_adapter(again.model, folder)
    check.compare(_to_call(wrapper, check, part.path), part.path, "PeftModel.from_pretrained")
    return True


def _check_on_rebuilt_model(folder: Path, weights: Tensors, trained: Tensors, path: str, check: ExportCheck) -> None:
    """Check the adapter on the rebuilt model, for a base that only the user's code can build."""
    if (restored := check.rebuild()) is None or not check.recorded_for(path, restored):
        return
    wrapper = _with_adapter(without_adapters(part_at(restored.model, path)), folder)
    _load(wrapper, {key: trained[key] for key in _differing(wrapper, trained, weights)})  # undo PiSSA's second split
    check.compare(_to_call(wrapper, check, path), path, "PeftModel.from_pretrained", restored)


def check_merged_weights(check: ExportCheck) -> None:
    """Raise unless the merged weights, in the user's model without its adapter, give the output from training."""
    if (restored := check.rebuild()) is None or not check.recorded_for("", restored):
        return
    model = without_adapters(restored.model)
    for module in model.modules():  # an adapter may have untied weights
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(weight.clone()))
    _load(model, {uncompiled(key): value for key, value in weights_in(check.checkpoint).tensors.items()})
    check.compare(model, "", "Merging the adapter", restored)


def _with_adapter(base: nn.Module, folder: Path) -> Any:
    """Load the folder's adapter onto the base, which PEFT changes in place, and return the PeftModel."""
    import peft

    experts = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("adapters")  # X-LoRA needs these passed again
    try:
        with warnings.catch_warnings(action="ignore"):  # training has already shown the config's warnings
            return peft.PeftModel.from_pretrained(
                base, folder, torch_device="cpu", **({"adapters": experts} if experts else {})
            )
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise DoesNotOpen(f"PeftModel.from_pretrained cannot open it: {type(error).__name__}: {cause}") from None


def _to_call(wrapper: Any, check: ExportCheck, path: str) -> nn.Module:
    """Return the module that training called. AdaLoRA's wrapper only adds to the loss, and fails outside training."""
    is_called_whole = not any(call.path for call, _ in check.recorded_for(path))
    is_needed = _is_wrapped(check.checkpoint, path) and wrapper.peft_type != "ADALORA"
    return wrapper if is_called_whole and is_needed else base_within(wrapper)


def _differing(model: nn.Module, trained: Tensors, saved: Tensors) -> set[str]:
    """Return the keys of the base's tensors that differ from their trained values and are not in the folder."""
    state, found = {uncompiled(key): value for key, value in model.state_dict().items()}, set()
    for key in map(uncompiled, plain_keys(model).values()):
        if key in trained and key not in saved and ".original_module." not in key:
            now, then = state[key], read_tensor(trained[key])
            if now.shape != then.shape or not torch.allclose(
                now, then.to(now.dtype), rtol=0, atol=_tolerance(key, now)
            ):
                found.add(key)
    return found


def _tolerance(key: str, tensor: torch.Tensor) -> float:
    """Return the absolute tolerance. A weight that PEFT splits again is rounded differently on other hardware."""
    if ".base_layer." not in key or not tensor.is_floating_point() or not tensor.numel():
        return 0
    return float(tensor.abs().max()) * 1e-5


def _load(model: nn.Module, tensors: Tensors) -> None:
    state = {uncompiled(key): value for key, value in model.state_dict().items()}
    for key in tensors.keys() & state.keys():
        state[key].copy_(read_tensor(tensors[key]))
