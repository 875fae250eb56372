"""Chooses Lightning's strategy: how the model is distributed, and how gradients are summed."""

from lightning.pytorch.strategies import DDPStrategy, Strategy

from stagewise.config.schema.settings import Trainer as TrainerSettings
from stagewise.config.schema.value_types import GradientSum
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.process_group import ProcessGroup


def build_strategy(
    settings: TrainerSettings, process_group: ProcessGroup, gradient_sum: GradientSum, *, has_user_hooks: bool
) -> Strategy | str:
    """The `strategy` argument of Lightning's trainer. The modules of `fsdp` and `zero` are slow to import."""
    if process_group.size == 1:
        return "auto"
    if settings.strategy == "fsdp":
        from stagewise.training.parallel.fsdp.strategy import ShardedStrategy

        return ShardedStrategy(process_group, has_user_hooks=has_user_hooks, is_ordered=gradient_sum == "ordered")
    ordered, fastest = OrderedStrategy, DDPStrategy
    if settings.strategy == "zero":
        from stagewise.training.parallel.zero import OrderedZeroStrategy, ZeroStrategy

        ordered, fastest = OrderedZeroStrategy, ZeroStrategy
    if gradient_sum == "ordered":
        return ordered(process_group, has_user_hooks=has_user_hooks)
    # Looking for unused parameters also fixes the gradient buckets, and with them the order of summation.
    return fastest(find_unused_parameters=True)
