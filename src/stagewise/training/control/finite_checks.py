"""Stops a stage whose loss or weights are no longer numbers, before a checkpoint can hold them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parameter import is_lazy

from stagewise.errors import StagewiseError, some_of
from stagewise.training.lightning.internals import is_accumulating

# A gradient scaler skips a step that overflows. So many in a row mean that no scale will help.
_TOLERATED_WITH_SCALER = 100
_STATISTICS = ("running_mean", "running_var")
REMEDY = (
    "The last checkpoint is untouched. Check the data, lower the learning rate or set trainer.gradient_clip_val. "
    "`recovery` goes back and skips that data by itself."
)


class FiniteLoss:
    """Counts the micro-batches in a row whose loss is NaN or infinite."""

    def __init__(self) -> None:
        # On a GPU these are tensors, so that no step has to wait for the device.
        self.streak: Any = 0
        self.longest: Any = 0

    def add(self, loss: torch.Tensor, trainer: Trainer) -> None:
        if loss.is_cpu and loss.numel() == 1:
            self.streak = 0 if math.isfinite(loss.item()) else self.streak + 1
            self.longest = self.streak
            if self.streak:
                self.check_loss(trainer)
        else:
            self.streak = torch.where(loss.isfinite().all(), 0, self.streak + 1)
            self.longest = self.streak.clamp(min=self.longest)

    def check_loss(self, trainer: Trainer) -> None:
        """Raise if the loss has not been finite. On a GPU, this waits for the device."""
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        tolerated = _TOLERATED_WITH_SCALER * trainer.accumulate_grad_batches if has_scaler else 0
        if self.longest > tolerated:
            step = trainer.global_step + 1 if is_accumulating(trainer) else trainer.global_step
            when = "at" if isinstance(self.longest, int) else "at or shortly before"
            raise StagewiseError(f"The loss is not finite (NaN or infinite) {when} step {step}. {REMEDY}")


def count_infinities(module: LightningModule) -> dict[str, int]:
    """Count the infinite values in each parameter and running statistic. A model may start with some, as a mask."""
    statistics = [(name, buffer) for name, buffer in module.named_buffers() if name.endswith(_STATISTICS)]
    return {
        name: _tolerated_count(tensor)
        for name, tensor in (*module.named_parameters(), *statistics)
        if _is_checked(tensor)
    }


def _tolerated_count(tensor: torch.Tensor) -> int:
    if _is_finite(tensor):
        return 0
    if tensor.requires_grad:  # in a weight that trains, NaN is never meant
        return int(tensor.isinf().sum())
    return int((~tensor.isfinite()).sum())


def _is_finite(tensor: torch.Tensor) -> bool:
    """A quick test that needs no copy. It may also fail for large values that are finite."""
    return is_lazy(tensor) or bool(tensor.detach().sum().isfinite())


def count_non_finite(state: Mapping[str, Any]) -> dict[str, int]:
    """For each weight that may have such values."""
    weights = {name: value for name, value in state.items() if isinstance(value, torch.Tensor) and _is_checked(value)}
    return {name: int((~value.isfinite()).sum()) for name, value in weights.items() if not _is_finite(value)}


def _is_checked(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def weights_problem(counts: Mapping[str, int], infinities: Mapping[str, int], step: int) -> str | None:
    """For weights that have more values that are not finite than `infinities` allows them."""
    broken = [name for name, allowed in infinities.items() if counts.get(name, 0) > allowed]
    return f"After step {step}, weights are not finite: {some_of(broken)}." if broken else None
