"""The weights in a stage's checkpoint, under the keys of the user's own model."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY


def submodule_state(state: Mapping[str, Any], prefix: str) -> OrderedDict[str, Any]:
    """The part of a state dict that belongs to one submodule; `prefix` is empty or ends with a dot."""
    part = OrderedDict((key.removeprefix(prefix), value) for key, value in state.items() if key.startswith(prefix))
    versions = getattr(state, "_metadata", {})
    vars(part)["_metadata"] = {
        name[len(prefix) :]: version for name, version in versions.items() if f"{name}.".startswith(prefix)
    }
    return part


def result_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state dict that is validated and exported, with the EMA weights if the stage exports those."""
    entry = checkpoint[ENTRY_KEY]
    average = checkpoint[EMA_KEY] if entry["exports_ema"] else {}
    return {**checkpoint["state_dict"], **{entry["model_prefix"] + key: value for key, value in average.items()}}


def weights_digest(state: Mapping[str, Any]) -> str:
    """Return a checksum of the tensors' names, dtypes, shapes and bytes."""
    digest = hashlib.sha256()
    for key, tensor in sorted(state.items()):
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
            flat = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
    return digest.hexdigest()
