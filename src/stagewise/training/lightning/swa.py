"""Makes Lightning's `StochasticWeightAveraging` resume in the middle of an epoch, and give up its average.

The callback counts on Lightning's own loop: it hands over its average after the point where a stage saves, takes an
extra epoch for BatchNorm's statistics, and picks up a restored state only at the start of an epoch.
"""

from typing import Any, Self

from lightning.pytorch.callbacks import StochasticWeightAveraging

from stagewise.errors import StagewiseError
from stagewise.training.lightning.internals import pretending_epoch
from stagewise.training.lightning.stage_trainer import StageTrainer


class SwaAdapter:
    """Wraps the callback of a trainer."""

    def __init__(self, callback: StochasticWeightAveraging, trainer: StageTrainer, scheduler_state: Any) -> None:
        self.callback = callback
        self.trainer = trainer
        self.scheduler_state = scheduler_state  # from the checkpoint, if the callback had begun by then

    @classmethod
    def take_over(cls, trainer: StageTrainer) -> Self | None:
        """Wrap the trainer's callback, if it has one, after the callbacks' states are restored."""
        callback = next((found for found in trainer.callbacks if isinstance(found, StochasticWeightAveraging)), None)
        if callback is None:
            return None
        module = trainer.lightning_module
        if callback.pl_module_contains_batch_norm(module) and not module.automatic_optimization:
            raise StagewiseError(
                "StochasticWeightAveraging cannot measure BatchNorm's statistics in a module that optimizes by hand, "
                "as its training_step would change the average. Use `ema` instead."
            )
        # Held back, as the callback would otherwise remove the schedulers before they are built and restored.
        scheduler_state = callback._scheduler_state
        callback._scheduler_state = None
        return cls(callback, trainer, scheduler_state)

    @property
    def has_begun(self) -> bool:
        """Whether averaging has begun. From then on, the trainer's scheduler is the callback's."""
        return self.callback._initialized or self.scheduler_state is not None

    def resume(self) -> None:
        """Let the callback take over the schedule as it had, in an epoch that it has already averaged."""
        if self.scheduler_state is None:
            return
        groups = self.trainer.optimizers[0].param_groups
        rates = [group["lr"] for group in groups]
        self.callback._scheduler_state = self.scheduler_state
        with pretending_epoch(self.trainer, self.callback._latest_update_epoch):
            self.callback.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def copy_average_to_module(self) -> None:
        assert self.callback._average_model is not None
        self.callback.transfer_weights(self.callback._average_model, self.trainer.lightning_module)
