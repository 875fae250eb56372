"""Writes the frozen weights under an adapter once, and omits them from each resume checkpoint."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.checkpoints import checksums
from stagewise.checkpoints.opening import FROZEN_KEY, FrozenReference, is_intact
from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY
from stagewise.checkpoints.storage import load_checkpoint, save_checkpoint


class FrozenFile:
    """A stage's frozen.ckpt. A checkpoint omits a weight only while it is bit-identical to the one in this file."""

    def __init__(self, path: Path, keys: Collection[str]) -> None:
        """`keys` are the state dict's keys of the frozen weights."""
        self.path = path
        self.keys = keys
        self.is_checked = False

    def without_frozen(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if not (self.path.exists() and (self.is_checked or is_intact(self.path))):
            state = checkpoint["state_dict"]
            weights = {key: value for key, value in state.items() if key in self.keys and _is_dense(value)}
            save_checkpoint({"global_step": 0, "state_dict": weights}, self.path)
        self.is_checked = True
        frozen = load_checkpoint(self.path)["state_dict"]
        reference = FrozenReference(checksum=checksums.read_trailer(self.path).checksum, names={})
        smaller = {**checkpoint, FROZEN_KEY: reference}
        for entry, prefix in (("state_dict", ""), (EMA_KEY, checkpoint[ENTRY_KEY]["model_prefix"])):
            if entry not in checkpoint:
                continue
            same = [key for key, value in checkpoint[entry].items() if _have_same_bits(value, frozen.get(prefix + key))]
            reference["names"][entry] = {key: prefix + key for key in same}
            smaller[entry] = copy.copy(checkpoint[entry])
            smaller[entry].update(dict.fromkeys(same))
        return smaller


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def _have_same_bits(value: Any, frozen: Tensor | None) -> bool:
    if frozen is None or not _is_dense(value) or (value.dtype, value.shape) != (frozen.dtype, frozen.shape):
        return False
    first, second = (tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8) for tensor in (value, frozen))
    return torch.equal(first, second)
