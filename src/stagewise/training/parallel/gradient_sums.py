"""How the gradients of a step's micro-batches are added up. docs/design/processes.md explains why the order matters."""

from collections.abc import Sequence

from torch import Tensor

from stagewise.checkpoints.stage_entry import StageEntry
from stagewise.config.schema.settings import Trainer as TrainerSettings
from stagewise.config.schema.value_types import GradientSum

NO_GRADIENT = -0.0
"""Adding it changes no bit of any number. Adding 0.0 would change -0.0."""


def choose_gradient_sum(settings: TrainerSettings, accelerator: str, resumed: StageEntry | None) -> GradientSum:
    """Return the config's `gradient_sum`, or else the one that the stage began with, or else the default."""
    if settings.gradient_sum:
        return settings.gradient_sum
    if resumed and resumed.gradient_sum:
        return resumed.gradient_sum
    return "fastest" if accelerator == "cuda" and settings.deterministic is False else "ordered"


def add_in_order(total: Tensor | None, received: Tensor, rescales: Sequence[float]) -> Tensor:
    """Add a round's gradients, one row for each rank, as one process would. The result may be `total` or a row.

    Each of `rescales` multiplies all that was added before that rank's gradient.
    """
    for gradient, rescale in zip(received, rescales, strict=True):
        if total is None:
            total = gradient
            continue
        if rescale != 1:
            total.mul_(rescale)
        total.add_(gradient)
    assert total is not None
    return total
