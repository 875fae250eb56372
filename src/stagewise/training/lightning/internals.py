"""Wrappers for the private parts of Lightning that Stagewise needs, one function each."""

import dataclasses
import logging
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from stagewise.data.combinators import Combine
from stagewise.patches.replacing import replaced
from stagewise.user_state.owners import CALLBACK, LIBRARIES
from stagewise.user_state.user_code import package_of

log = logging.getLogger(__name__)

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def is_accumulating(trainer: Trainer) -> bool:
    """Whether more micro-batches follow this one before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


@contextmanager
def pretending_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    """Context in which `trainer.current_epoch` is `epoch`."""
    with replaced(trainer.fit_loop.epoch_progress.current, "processed", epoch):
        yield


@contextmanager
def pretending_to_validate(trainer: Trainer) -> Iterator[None]:
    """Context in which `trainer.validating` is true and `trainer.training` is false."""
    with replaced(trainer.state, "stage", RunningStage.VALIDATING):
        yield


def is_fitting(trainer: Trainer) -> bool:
    """Whether `fit` is running, which includes validation during training."""
    return trainer.state.fn == "fit"


def overrides(owner: LightningModule | LightningDataModule, hook: str) -> bool:
    """Whether the user's class defines the hook."""
    return is_overridden(hook, owner)


def training_step_arguments(trainer: Trainer, batch: Any, batch_index: int) -> list[Any]:
    """The batch, and its index if the module's `training_step` takes one."""
    return list(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_index).values())


def evaluation_batch_size(trainer: Trainer) -> int | None:
    """Return the number of samples in the current evaluation batch, if it is known."""
    assert trainer._results is not None
    return trainer._results.batch_size


def step_through(trainer: Trainer, optimizer: Optimizer) -> None:
    """Let automatic optimization step this optimizer. `trainer.optimizers` stays as it is."""
    strategy = trainer.strategy
    strategy._lightning_optimizers = [LightningOptimizer._to_lightning_optimizer(optimizer, strategy)]


def leave_unscaling_to_scaler(optimizer: Optimizer) -> None:
    """Make the scaler unscale the gradients. A fused optimizer does so within its step, too late for clipping."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer)["_step_supports_amp_scaling"] = False


def gradient_scale(trainer: Trainer, optimizer: Optimizer) -> float:
    """Return the loss scale that the gradients still contain before the step of a fused optimizer; otherwise 1."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return float(scaler.get_scale()) if scaler and getattr(optimizer, "_step_supports_amp_scaling", False) else 1.0


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return Lightning's checkpoint, after all `on_save_checkpoint` hooks. Under `zero`, only this rank's state."""
    whole_state = trainer.strategy.optimizer_state

    def own_state(optimizer: Any) -> Any:
        return optimizer.own_state_dict() if hasattr(optimizer, "own_state_dict") else whole_state(optimizer)

    with replaced(trainer.strategy, "optimizer_state", own_state):
        return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def call_on_load_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)


def restore_callbacks(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
    call._call_callbacks_load_state_dict(trainer, checkpoint)


def restore_datamodule(datamodule: LightningDataModule | None, checkpoint: Mapping[str, Any]) -> None:
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])


def restore_precision_plugin(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Restore the gradient scaler, if there is one."""
    plugin = trainer.precision_plugin
    plugin.on_load_checkpoint(checkpoint)
    if type(plugin).__qualname__ in checkpoint:
        plugin.load_state_dict(checkpoint[type(plugin).__qualname__])


def restore_callback_metrics(trainer: Trainer, metrics: Mapping[str, Tensor]) -> None:
    trainer._logger_connector._callback_metrics.update(metrics)


def has_batch_hooks(module: LightningModule, datamodule: LightningDataModule | None) -> bool:
    owners = [module] if datamodule is None else [module, datamodule]
    return any(is_overridden(hook, owner) for hook in _BATCH_HOOKS for owner in owners)


def apply_batch_hooks(trainer: Trainer, batch: Any, set_index: int = 0) -> Any:
    """Return a batch as a step gets it: cast to the precision, on the device, and after the user's batch hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=set_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=set_index)


@contextmanager
def batch_hooks_of(provider: Any, trainer: Trainer) -> Iterator[None]:
    """Context in which a split with its own data module uses that module's batch hooks instead of training's."""
    if not isinstance(provider, LightningDataModule):
        yield
        return
    with replaced(trainer._data_connector._datahook_selector, "datamodule", provider):
        yield


def unwrap_combined_loader(loader: Any) -> Any:
    """Convert a `CombinedLoader` to Stagewise's `Combine`. Return anything else unchanged."""
    if hasattr(loader, "iterables") and hasattr(loader, "flattened"):  # under either of Lightning's import names
        return Combine(loader.iterables, loader._mode)
    return loader


def started_wandb_run(logger: Logger) -> Any:
    """Return a `WandbLogger`'s run, or None. Its public `experiment` would start one."""
    return logger._experiment if isinstance(logger, WandbLogger) else None


class DiscardingExperiment(_DummyExperiment):
    """`self.logger.experiment` if the user has configured no logger. It accepts any call, and warns once."""

    has_warned = False

    @override
    def nop(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning("The module uses self.logger.experiment, but `loggers` names none, so its calls are discarded.")


def user_callbacks(trainer: Trainer) -> dict[str, Callback]:
    """Return the callbacks that are neither Lightning's nor Stagewise's, by a path that starts with `callback_path`."""
    found: dict[str, Callback] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if package_of(type(callback)) not in LIBRARIES and not isinstance(callback, ProgressBar):
            path = callback_path(callback.state_key)
            found[f"{path}{sum(other.startswith(path) for other in found)}"] = callback
    return found


def callback_path(state_key: str) -> str:
    return f"{CALLBACK}{state_key} "


def stateless_callbacks(trainer: Trainer) -> dict[str, Callback]:
    """Return the user's callbacks that do not define `state_dict`."""
    callbacks = user_callbacks(trainer).items()
    return {path: callback for path, callback in callbacks if not is_overridden("state_dict", callback, Callback)}


def user_objects(trainer: Trainer) -> dict[str, Any]:
    """Return the module and the user's callbacks, by path."""
    return {"": trainer.lightning_module, **user_callbacks(trainer)}


def overridden_anywhere(trainer: Trainer, hook: str) -> bool:
    """Whether the user's module or one of their callbacks defines the hook."""
    module = trainer.lightning_module
    in_callback = hasattr(Callback, hook) and any(
        is_overridden(hook, one, Callback) for one in user_callbacks(trainer).values()
    )
    return in_callback or (package_of(type(module)) != "stagewise" and is_overridden(hook, module, LightningModule))


@contextmanager
def with_callback(trainer: Trainer, callback: Callback, *, first: bool) -> Iterator[None]:
    """Context in which the trainer has an extra callback, so that other steps do not pay for it."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks.insert(0 if first else len(callbacks), callback)
    try:
        yield
    finally:
        callbacks.remove(callback)


@contextmanager
def without_logger(trainer: Any) -> Iterator[None]:
    """Context in which anything sent to `self.logger` is discarded."""
    with replaced(trainer, "hooks", dataclasses.replace(trainer.hooks, module_logger=DummyLogger())):
        yield
