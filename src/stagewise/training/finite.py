"""Stops a stage whose loss or weights are no longer numbers, before a checkpoint can hold them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parameter import is_lazy

from stagewise.errors import StagewiseError, some_of

# A gradient scaler skips a step that overflows. So many in a row mean that no scale will help.
_TOLERATED_WITH_SCALER = 100
_REMEDY = "The last checkpoint is untouched. Check the data, lower the learning rate or set trainer.gradient_clip_val."


class FiniteLoss(Callback):
    def __init__(self) -> None:
        self.streak: Any = 0  # on the loss's device, so that no step has to wait for it
        self.longest: Any = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if not isinstance(loss, torch.Tensor):
            return
        if loss.is_cpu and loss.numel() == 1:
            self.streak = 0 if abs(loss.item()) < float("inf") else self.streak + 1
            self.longest = self.streak
            if self.streak:
                self.check_loss(trainer)
        else:
            self.streak = (self.streak + 1) * ~loss.isfinite().all()
            self.longest = self.streak.clamp(min=self.longest)

    def check_loss(self, trainer: Trainer) -> None:
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        if self.longest > (_TOLERATED_WITH_SCALER * trainer.accumulate_grad_batches if has_scaler else 0):
            step = trainer.global_step + trainer.fit_loop._should_accumulate()
            when = "at" if isinstance(self.longest, int) else "at or shortly before"
            raise StagewiseError(f"The loss is not finite (NaN or infinite) {when} step {step}. {_REMEDY}")


def check_weights(state: Mapping[str, Any], trainable: Collection[str], step: int) -> None:
    weights = {name: state[name] for name in trainable if isinstance(state.get(name), torch.Tensor)}
    suspect = (name for name, value in weights.items() if not is_lazy(value) and value.sum().isnan())  # needs no copy
    if broken := [name for name in suspect if weights[name].isnan().any()]:
        raise StagewiseError(f"After step {step}, weights are not finite: {some_of(broken)}. {_REMEDY}")
