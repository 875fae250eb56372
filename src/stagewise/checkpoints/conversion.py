"""A stage's checkpoint to model.safetensors."""

import logging
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from stagewise.checkpoints import sealed
from stagewise.checkpoints.weights import final_checkpoint, model_weights
from stagewise.errors import some_of
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder

log = logging.getLogger(__name__)


def convert_stage(stage: Stage) -> None:
    checkpoint = sealed.load(final_checkpoint(stage.fingerprint))
    weights = model_weights(checkpoint)
    tensors = {key: value for key, value in weights.items() if isinstance(value, torch.Tensor)}
    if left_out := [key for key in weights if key not in tensors]:
        log.warning("These entries are no tensors, and stay in checkpoint.ckpt only: %s", some_of(left_out))
    path = StageFolder(stage.fingerprint).model
    write_safetensors(tensors, path, {"step": str(checkpoint["global_step"]), "fingerprint": stage.fingerprint})
    log.info("Wrote %d tensors to %s.", len(tensors), path)


def write_safetensors(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Tied weights are written under each of their names, so that a strict load succeeds."""
    storages: set[int] = set()
    separate = {}
    for key, tensor in tensors.items():
        tensor = tensor.detach().to_dense().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with atomic.replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(separate, temporary, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        temporary.chmod(usual_mode)  # safetensors makes its files private
