"""Mixup (Zhang et al., 2018), as a batch transform."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from stagewise.errors import StagewiseError
from stagewise.runtime import devices


@dataclass
class Blend:
    """A target with weight `share`, and its permutation by `order` with the rest. Losses are blended, not labels."""

    target: Any
    order: Tensor
    share: float


def reordered(values: Any, order: Tensor) -> Any:
    return apply_to_collection(values, Tensor, lambda tensor: tensor[devices.send(order, tensor.device)])


class Mixup:
    """Blends each sample with another of its micro-batch, by a weight drawn from Beta(alpha, alpha)."""

    def __init__(self, alpha: float = 0.2) -> None:
        if not alpha > 0:
            raise StagewiseError(f"Mixup's alpha is {alpha}, but must be above zero. To turn it off, remove it.")
        self.alpha = alpha

    def __call__(self, batch: Any) -> tuple[Any, ...]:
        if not isinstance(batch, list | tuple) or len(batch) < 2 or isinstance(batch[1], Blend):
            raise StagewiseError("Mixup needs batches of (inputs, target) that are not mixed yet, and a loss section.")
        inputs, target, *weights = batch
        tensors: list[Tensor] = []
        apply_to_collection(inputs, Tensor, tensors.append)
        if not tensors or not all(tensor.is_floating_point() for tensor in tensors):
            raise StagewiseError("Mixup needs floating-point inputs, but these hold integers such as tokens.")
        share, order = float(np.random.beta(self.alpha, self.alpha)), torch.randperm(len(tensors[0]))
        mixed = apply_to_collection(
            inputs, Tensor, lambda tensor: share * tensor + (1 - share) * reordered(tensor, order)
        )
        return mixed, Blend(target, order, share), *weights
