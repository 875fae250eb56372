"""Adapts Lightning's callbacks that rely on its own loop to a stage's loop, or rejects them before the first step.

`StochasticWeightAveraging` needs the most help: it transfers its average after the stage has saved, takes an extra
epoch for BatchNorm's statistics, and applies a restored state only at the start of an epoch.
"""

from typing import Any, Self

from lightning.fabric.utilities.throughput import Throughput
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
    ThroughputMonitor,
)
from lightning.pytorch.trainer.states import RunningStage

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.training.lightning.internals import pretending_epoch
from stagewise.training.lightning.stage_trainer import StageTrainer

_REFUSED: dict[type[Callback], str] = {
    BatchSizeFinder: "lets the hardware choose the batch size, and so the result. Remove it, set loader.batch_size, "
    "and lower loader.micro_batch_size until that fits the device.",
    LearningRateFinder: "trains and rewinds by itself, which a stage cannot resume. Remove it, and try the rates "
    "with a `sweep`.",
    SpikeDetection: "cannot load the state that it saves, so the stage could be neither resumed nor evaluated. "
    "Remove it, and set recovery.spike.",
}


def fit_stock_callbacks(trainer: StageTrainer, stage: Stage) -> None:
    """Adapt or reject each callback. Call this after `setup`, when the trainer also has the module's own callbacks."""
    for callback in trainer.callbacks:
        subject = f"{stage.where('callbacks')}: {type(callback).__name__}"
        for kind, problem in _REFUSED.items():
            if isinstance(callback, kind):
                raise StagewiseError(f"{subject} {problem}")
        if isinstance(callback, StochasticWeightAveraging) and stage.settings.select == "best":
            raise StagewiseError(
                f"{subject} makes its average the result, but select: best picks a checkpoint. Remove one of them. "
                "To select among averaged weights, use `ema`."
            )
        if isinstance(callback, ModelPruning) and callback._use_lottery_ticket_hypothesis:
            raise StagewiseError(
                f"{subject} would rewind to weights that are in no checkpoint, and that it takes before the stage's "
                "own are loaded. Set use_lottery_ticket_hypothesis: false."
            )
        if isinstance(callback, ThroughputMonitor):  # the stage had no validation yet when its `setup` ran
            callback._throughputs.setdefault(
                RunningStage.VALIDATING, Throughput(callback.available_flops, trainer.world_size, **callback.kwargs)
            )


class SwaAdapter:
    """Wraps a trainer's `StochasticWeightAveraging`."""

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
                "StochasticWeightAveraging cannot measure BatchNorm's statistics under manual optimization, "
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
        """Make the callback reinstall its scheduler, by replaying the start of an epoch that it has averaged."""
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
