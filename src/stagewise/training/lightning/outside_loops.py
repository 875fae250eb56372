"""The first steps of `Trainer.fit` as separate functions, for restoring a model without training it."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

# What Lightning passes to `setup`: equal to "fit" and "test", and with a `value` too.
FIT, TEST = TrainerFn.FITTING, TrainerFn.TESTING


def attach(trainer: Trainer, module: LightningModule, datamodule: LightningDataModule | None) -> None:
    """Give the module and the data module their trainer."""
    trainer._data_connector.attach_data(module, datamodule=datamodule)


def begin_fit(trainer: Trainer, module: LightningModule, datamodule: LightningDataModule | None) -> None:
    """Put the trainer in the state in which `fit` calls the first hook."""
    trainer.strategy.connect(module)
    attach(trainer, module, datamodule)
    trainer.state.fn, trainer.state.stage = TrainerFn.FITTING, RunningStage.TRAINING


def begin_predicting(trainer: Trainer) -> None:
    trainer.state.fn, trainer.state.stage = TrainerFn.PREDICTING, RunningStage.PREDICTING


def call_prepare_data(trainer: Trainer) -> None:
    trainer._data_connector.prepare_data()


def call_configure_model(trainer: Trainer) -> None:
    call._call_configure_model(trainer)


def call_after_setup(trainer: Trainer) -> None:
    """Convert the module to the trainer's precision, and call the `after_setup` that the trainer was built with."""
    trainer._checkpoint_connector._restore_modules_and_callbacks()


def restore_counters(trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
    """Set `current_epoch` and `global_step` from the checkpoint."""
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    epoch_loop, step = trainer.fit_loop.epoch_loop, checkpoint["global_step"]
    epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
