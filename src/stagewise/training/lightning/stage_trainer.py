"""A Lightning trainer that is set up from a stage's settings, and leaves signals and restoring to Stagewise."""

import logging
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from torch import Tensor, nn
from typing_extensions import override

from stagewise.checkpoints.stage_entry import Limits
from stagewise.config.instantiate import build
from stagewise.config.schema.settings import Trainer as TrainerSettings
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import ConfigError, StagewiseError, some_of
from stagewise.patches.replacing import replace
from stagewise.plan.stages import Stage
from stagewise.training import kernels
from stagewise.training.lightning.caches import turn_caches_off
from stagewise.training.lightning.pytorch_lightning_classes import adopt, under_new_name
from stagewise.training.lightning.transfers import adapt_strategy
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.weights.loading.float_types import convert_tensors, has_32_bit_weights, narrow_weights, widening_to_fit

LIGHTNING_LOGS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# Warnings about things that Stagewise handles, or that users cannot act on.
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
    "Experiment logs directory .* exists and is not empty",  # a CSVLogger gets all rows again
    ".*callbacks used to create the checkpoint need to be provided",
)
# These modules read the stage's length, but that does not affect training.
_HARMLESS_READERS = (
    "lightning.pytorch.loops",
    "lightning.pytorch.trainer",
    "lightning.pytorch.callbacks.progress",
)


class _NoSignals(_SignalConnector):
    @override
    def register_signal_handlers(self) -> None:
        """Register none, as Lightning's handlers would stop in the middle of a step."""


class _AfterSetup(_CheckpointConnector):
    """Calls `after_setup` at the point where Lightning would load a checkpoint's weights."""

    def __init__(self, trainer: Trainer, after_setup: Callable[[], None]) -> None:
        super().__init__(trainer)
        self.after_setup = after_setup

    @override
    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        module, plugin = self.trainer.lightning_module, self.trainer.precision_plugin
        turn_caches_off(module)
        # Converted first, as loading 64-bit weights into a 32-bit model would lose bits.
        plugin.convert_module(module)
        if not has_32_bit_weights(plugin.precision):
            self.after_setup()
            return
        with widening_to_fit(module, *module.children()):
            self.after_setup()
        if narrow := narrow_weights(module):
            replace(plugin, "pre_backward", partial(_refuse_unfrozen, narrow, plugin.pre_backward))


def _refuse_unfrozen(narrow: Mapping[str, Tensor], pre_backward: Callable[..., Tensor], *args: Any) -> Tensor:
    """Raise before a backward pass if weights that stayed in 16 bits while frozen have been unfrozen."""
    if unfrozen := [name for name, weight in narrow.items() if weight.requires_grad]:
        raise StagewiseError(
            f"{some_of(unfrozen, 4)} were frozen when the stage began, and so stayed in 16 bits, in which most "
            "updates would vanish. To unfreeze them during training, give from_pretrained dtype: float32."
        )
    return pre_backward(*args)


class _HalfPrecision(HalfPrecision):
    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Lightning's would also round the rotary frequencies of a Hugging Face model."""
        dtype = self._desired_input_dtype
        convert_tensors(module, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        return module


class _Environment(LightningEnvironment):
    """Tells Lightning its rank. Its own detection of Slurm would take a job's one task to mean one process."""

    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__()
        self.process_group = process_group

    @override
    def world_size(self) -> int:
        return 1 if self.process_group.is_single_process else super().world_size()

    @override
    def global_rank(self) -> int:
        return 0 if self.process_group.is_single_process else super().global_rank()


@dataclass(frozen=True)
class TrainerHooks:
    """What a `StageTrainer` gets from the code that drives it."""

    after_setup: Callable[[], None]  # called where Lightning would load a checkpoint
    count_own_steps: Callable[[], float]  # gives `estimated_stepping_batches`
    module_logger: Logger | None = None  # what a module finds as `self.logger`
    tokens: int | None = None  # the stage's length, if it is in tokens


class StageTrainer(Trainer):
    """A trainer that records whether the user's code reads the stage's length.

    If it does, a longer stage might train the same steps differently, and so cannot continue from this one's
    checkpoint.
    """

    # Lightning's connectors set these.
    callbacks: list[Callback]
    datamodule: LightningDataModule | None

    def __init__(self, hooks: TrainerHooks, process_group: ProcessGroup, **options: Any) -> None:
        self.hooks = hooks
        self.process_group = process_group
        self.length_was_read = False
        self.own_steps_were_read = False
        self.schedule_read_length = False
        super().__init__(**options)
        self._signal_connector = _NoSignals(self)
        self._checkpoint_connector = _AfterSetup(self, hooks.after_setup)
        adapt_strategy(self)

    @property
    @override
    def progress_bar_metrics(self) -> dict[str, Any]:
        """Converted to numbers only on access, as that waits for the GPU."""
        return convert_tensors_to_scalars(super().progress_bar_metrics)  # type: ignore[no-any-return]

    @property
    @override
    def logger(self) -> Logger | None:
        """What a module finds as `self.logger`. Lightning itself writes only to `loggers`."""
        return self.hooks.module_logger or super().logger

    @logger.setter
    @override
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    # The user's data code runs as if there were one process. These three answer accordingly.

    @property
    @override
    def num_devices(self) -> int:
        return 1 if self.world_size == 1 else super().num_devices

    @property
    @override
    def num_nodes(self) -> int:
        return 1 if self.world_size == 1 else super().num_nodes

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        if not super().distributed_sampler_kwargs:
            return None
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    @override
    def max_steps(self) -> int:
        self._note_reader()
        return self.fit_loop.max_steps

    @property
    @override
    def max_epochs(self) -> int | None:
        self._note_reader()
        return self.fit_loop.max_epochs

    @property
    @override
    def estimated_stepping_batches(self) -> float:
        """The steps of this stage alone."""
        if self.hooks.tokens:
            raise StagewiseError(
                "A schedule needs the stage's number of steps, which is not known, as its length is in tokens. "
                "Use stagewise.WarmupStableDecay in `scheduler`, ramp optimizer.lr, or give the stage `steps`."
            )
        self.length_was_read = True
        self.own_steps_were_read = True
        return self.hooks.count_own_steps()

    def length_for_schedule(self) -> float:
        """The stage's tokens or steps, for a WarmupStableDecay, whose use of them is known."""
        self.schedule_read_length = True
        return self.hooks.tokens or self.hooks.count_own_steps()

    def limits(self) -> Limits:
        """Return the three properties above, without recording that the length was read."""
        loop = self.fit_loop
        return Limits(max_steps=loop.max_steps, max_epochs=loop.max_epochs, own_steps=self.hooks.count_own_steps())

    def _note_reader(self) -> None:
        reader = sys._getframe(2).f_globals.get("__name__", "")  # the module that read the property
        if not under_new_name(reader).startswith(_HARMLESS_READERS):
            self.length_was_read = True


def build_callbacks(stage: Stage) -> list[Callback]:
    """The config's callbacks, built under a seed of their own."""
    reseed(derive_seed(stage.settings.seed, "callbacks"))
    callbacks = [adopt(build(spec)) for spec in stage.settings.callbacks]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"{stage.where('callbacks')} holds a {type(callback).__name__}, not a lightning.pytorch.Callback."
            )
    return callbacks


def build_trainer(
    settings: TrainerSettings,
    process_group: ProcessGroup,
    hooks: TrainerHooks,
    *,
    precision: str,
    callbacks: list[Callback],
    **options: Any,
) -> StageTrainer:
    """`options` go to Lightning. This sets flags of the whole process; see `process_state_restored`."""
    for name in LIGHTNING_LOGS:
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    torch.set_float32_matmul_precision(settings.matmul_precision)
    deterministic = kernels.choose(settings.deterministic, process_group.accelerator)
    plugins: list[Any] = [_Environment(process_group)]
    if precision == "16-mixed" and process_group.accelerator == "cpu":  # Lightning would swap in bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
    elif precision in ("16-true", "bf16-true"):
        plugins.append(_HalfPrecision(precision))  # type: ignore[arg-type]
    else:
        options["precision"] = precision
    return StageTrainer(
        hooks,
        process_group,
        accelerator=process_group.accelerator,
        devices=process_group.per_node,
        num_nodes=process_group.size // process_group.per_node,
        plugins=plugins,
        callbacks=callbacks,
        deterministic=deterministic,
        benchmark=True if process_group.accelerator == "cuda" and not deterministic else None,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        **options,
    )
