"""A Lightning trainer, set up from a stage's settings."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.model_helpers import is_overridden

from stagewise.config.instantiate import build
from stagewise.errors import ConfigError
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.training.parallel.process_group import ProcessGroup

# Advice about things that Stagewise has taken over, or that users cannot act on.
_NOISE = (
    ".*but have no `val_dataloader`",
    ".*but have no `validation_step`",
    ".*It is recommended to use `self.log",
    ".*does not have many workers",
    ".*GPU available but not used",
    ".*`srun` command is available",
    ".*isinstance.treespec, LeafSpec",
    ".*'set_vital' is deprecated",
    ".*This DataLoader will create",
    ".*`torch.jit.(script|interface)` is deprecated",
    ".*Seems like `optimizer.step..` has been overridden",
    ".*callbacks used to create the checkpoint need to be provided",
)
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LOOKS_WITHOUT_EFFECT = (
    "lightning.pytorch.loops",
    "lightning.pytorch.trainer",
    "lightning.pytorch.callbacks.progress",
)


class _NoSignals(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Lightning's handlers would stop in the middle of a step."""


class _Restorer(_CheckpointConnector):
    """Calls back at the moment when Lightning would load a checkpoint's weights."""

    def __init__(self, trainer: Trainer, restore: Callable[[], None]) -> None:
        super().__init__(trainer)
        self.restore_weights = restore

    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        # Converted first, as loading 64-bit weights into a 32-bit model would lose bits.
        self.trainer.precision_plugin.convert_module(self.trainer.lightning_module)
        self.restore_weights()


class _Environment(LightningEnvironment):
    """Lightning's own detection of Slurm would take a job's one task to mean one process."""

    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__()
        self.process_group = process_group

    def world_size(self) -> int:
        return 1 if self.process_group.is_single_process else super().world_size()

    def global_rank(self) -> int:
        return 0 if self.process_group.is_single_process else super().global_rank()


class StageTrainer(Trainer):
    """Notes whether the user's code asks how long the stage is: a longer stage would then train otherwise."""

    length_was_read = False
    own_steps_were_read = False
    module_logger: Callable[[], Logger | None] = staticmethod(lambda: None)
    count_own_steps: Callable[[], float] = staticmethod(lambda: float("inf"))

    @property
    def logger(self) -> Logger | None:
        """What a module finds as `self.logger`. Lightning itself writes only to `loggers`."""
        return self.module_logger() or super().logger

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    @property
    def num_devices(self) -> int:
        return 1 if self.world_size == 1 else super().num_devices

    @property
    def num_nodes(self) -> int:
        return 1 if self.world_size == 1 else super().num_nodes

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        usual = super().distributed_sampler_kwargs
        return usual and {"num_replicas": self.world_size, "rank": self.global_rank}

    def _note_reader(self) -> None:
        if not sys._getframe(2).f_globals.get("__name__", "").startswith(_LOOKS_WITHOUT_EFFECT):
            self.length_was_read = True

    @property
    def max_steps(self) -> int:
        self._note_reader()
        return self.fit_loop.max_steps

    @property
    def max_epochs(self) -> int | None:
        self._note_reader()
        return self.fit_loop.max_epochs

    @property
    def estimated_stepping_batches(self) -> float:
        """The steps of this stage alone."""
        self.length_was_read = self.own_steps_were_read = True
        return self.count_own_steps()


def has_batch_hooks(module: LightningModule, datamodule: LightningDataModule | None) -> bool:
    owners = [module] if datamodule is None else [module, datamodule]
    return any(is_overridden(hook, owner) for hook in _BATCH_HOOKS for owner in owners)


def apply_batch_hooks(trainer: Trainer, batch: Any, set_index: int = 0) -> Any:
    """A loader's batch as a step gets it: in the precision, on the device, and after the user's batch hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=set_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=set_index)


def build_callbacks(stage: Stage) -> list[Callback]:
    callbacks = [build(spec) for spec in stage.settings.callbacks]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"{stage.where('callbacks')} holds a {type(callback).__name__}, which is no lightning.pytorch.Callback."
            )
    return callbacks


def build_trainer(
    stage: Stage,
    process_group: ProcessGroup,
    precision: str,
    restore: Callable[[], None],
    *,
    callbacks: list[Callback],
    **options: Any,
) -> StageTrainer:
    settings = stage.settings.trainer
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    torch.set_float32_matmul_precision(settings.matmul_precision)
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    plugins: list[Any] = [_Environment(process_group)]
    if precision == "16-mixed" and process_group.accelerator == "cpu":  # Lightning would swap in bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
    else:
        options["precision"] = precision
    strategy = DDPStrategy
    if settings.strategy == "zero":
        from stagewise.training.parallel.zero import ZeroStrategy as strategy  # slow to import
    trainer = StageTrainer(
        accelerator=process_group.accelerator,
        devices=process_group.per_node,
        num_nodes=process_group.size // process_group.per_node,
        # Looking for unused parameters also fixes the gradient buckets, and with them the order of summation.
        strategy=strategy(find_unused_parameters=True) if process_group.size > 1 else "auto",
        plugins=plugins,
        callbacks=callbacks,
        deterministic=settings.deterministic,
        default_root_dir=StageFolder(stage.fingerprint).path,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        **options,
    )
    trainer._signal_connector = _NoSignals(trainer)
    trainer._checkpoint_connector = _Restorer(trainer, restore)
    return trainer
