"""Measures the norm of a step's gradient, before it is clipped."""

from collections.abc import Callable

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from stagewise.training.lightning.internals import gradient_scale
from stagewise.training.parallel.shares import total_norm


class GradientNorm(Callback):
    """With several optimizer steps in a step, it keeps the norm before the last."""

    def __init__(self, is_due: Callable[[], bool]) -> None:
        self.is_due = is_due
        self.value: float | None = None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.is_due():
            gradients = [parameter.grad for parameter in pl_module.parameters() if parameter.grad is not None]
            dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
            self.value = float(total_norm(dense)) / gradient_scale(trainer, optimizer)

    def take(self) -> float | None:
        value, self.value = self.value, None
        return value
