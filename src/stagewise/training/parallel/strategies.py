"""Chooses how the processes wrap the model and join their gradients."""

from lightning.pytorch.strategies import DDPStrategy, Strategy

from stagewise.config.schema.settings import Trainer as TrainerSettings
from stagewise.training.parallel.process_group import ProcessGroup


def build_strategy(settings: TrainerSettings, process_group: ProcessGroup) -> Strategy | str:
    """The `strategy` argument of Lightning's trainer."""
    if process_group.size == 1:
        return "auto"
    # Looking for unused parameters also fixes the gradient buckets, and with them the order of summation.
    if settings.strategy == "zero":
        from stagewise.training.parallel.zero import ZeroStrategy  # slow to import

        return ZeroStrategy(find_unused_parameters=True)
    return DDPStrategy(find_unused_parameters=True)
