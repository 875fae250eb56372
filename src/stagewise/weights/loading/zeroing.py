"""Applies `zero`, so that a new branch starts with no effect."""

from collections.abc import Collection

import torch
from torch import nn

from stagewise.config.schema.settings import Zero
from stagewise.errors import ConfigError
from stagewise.weights.loading.matching import matching_keys, unmatched


def parts_to_zero(model: nn.Module, zero: Zero, loaded: Collection[str], where: str) -> dict[str, list[torch.Tensor]]:
    """For each key, the views to clear."""
    state = {key: value for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    for pattern in zero.keys:
        if problem := unmatched(list(state), pattern):
            raise ConfigError(f"{where} has a pattern that {problem}")
    parts = {}
    for key in matching_keys(state, zero.keys):
        tensor = state[key]
        if zero.if_not_loaded and key in loaded:
            continue
        if zero.chunks is None:
            parts[key] = [tensor]
        elif not -tensor.ndim <= zero.dim < tensor.ndim or tensor.shape[zero.dim] % zero.chunks:
            raise ConfigError(
                f"{where} cannot cut {key}, of shape {list(tensor.shape)}, into {zero.chunks} equal chunks "
                f"along dimension {zero.dim}."
            )
        else:
            parts[key] = [tensor.chunk(zero.chunks, zero.dim)[index] for index in zero.at]
    return parts
