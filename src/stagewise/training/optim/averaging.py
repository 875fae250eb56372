"""Evaluation weights that differ from the trained ones: a moving average, or a schedule-free optimizer's average."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stagewise.config.instantiate import locate
from stagewise.config.schema.sections import Ema
from stagewise.config.tree import TARGET
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.fingerprints import optimizer_specs
from stagewise.plan.stages import Stage
from stagewise.training.lightning.internals import is_accumulating
from stagewise.training.parallel.sharded_tensors import local, sharded_like


def _has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def is_schedule_free(stage: Stage) -> bool:
    """Whether one of the config's optimizers is schedule-free. A LightningModule switches its own optimizers' modes."""
    settings = stage.settings
    if not any(_has_modes(locate(scope["optimizer"][TARGET])) for scope in optimizer_specs(settings).values()):
        return False
    if settings.ema:
        raise ConfigError(f"{stage.where('ema')} would average what a schedule-free optimizer has averaged. Remove it.")
    if settings.trainer.strategy == "zero" or settings.is_sharded:
        raise ConfigError(f"{stage.where('trainer', 'strategy')} cannot shard a schedule-free optimizer. Use ddp.")
    return True


class ScheduleFreeAverage(Callback):
    """Swaps the optimizers' average into the model for validation, and provides it for the result."""

    is_used = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizers: list[Any] = []
        self.validating = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.optimizers = [optimizer for optimizer in trainer.optimizers if _has_modes(optimizer)]

    def start(self, saved: Mapping[str, Any]) -> None:
        """The average needs no restoring, as it follows from the optimizers' state."""
        for optimizer in self.optimizers:
            optimizer.train()

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Context with the average in the model. Restores from copies, as the optimizer's `train()` would round."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        trained = {parameter: parameter.detach().clone() for group in groups for parameter in group["params"]}
        for optimizer in self.optimizers:
            optimizer.eval()
        try:
            yield
        finally:
            for optimizer in self.optimizers:
                optimizer.train()
            with torch.no_grad():
                for parameter, value in trained.items():
                    parameter.copy_(value)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validating.enter_context(self._averaged())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validating.close()

    def weights(self) -> dict[str, Any]:
        """The model's whole state dict, with the average in it."""
        with self._averaged():
            averages: dict[Tensor, Tensor] = {weight: weight.detach().clone() for weight in self.model.parameters()}
        return {
            key: averages.get(value, value).detach() if isinstance(value, Tensor) else value
            for key, value in self.model.state_dict(keep_vars=True).items()
        }


class MovingAverage(Callback):
    """Averages the parameters after each step, and puts the average into the model for validation.

    Buffers, such as BatchNorm's statistics, are averages already, and are used unchanged.
    """

    def __init__(self, settings: Ema, model: nn.Module) -> None:
        self.settings = settings
        self.is_used = settings.use
        self.model = model
        self.averages: dict[Tensor, Tensor] = {}  # by parameter
        self.trained: list[Tensor] = []  # the parameters' own values, during a validation

    def start(self, saved: Mapping[str, Any]) -> None:
        """Start each average from its saved value, or else from the parameter."""
        for name, parameter in self.model.named_parameters():
            if is_lazy(parameter):
                raise StagewiseError(f"ema cannot average {name}, which has no shape until the first step.")
            value = sharded_like(parameter, saved.get(name, parameter).detach())
            is_frozen = not parameter.requires_grad and torch.equal(value.to(parameter), parameter)
            if parameter.is_floating_point() and not is_frozen:
                dtype = torch.promote_types(parameter.dtype, torch.float32)  # a small update vanishes in 16 bits
                self.averages[parameter] = value.to(parameter.device, dtype, copy=True)

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.averages and not is_accumulating(trainer):
            current = [local(parameter).to(average.dtype) for parameter, average in self.averages.items()]
            torch._foreach_lerp_(list(map(local, self.averages.values())), current, 1 - self.settings.decay)

    @torch.no_grad()
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.is_used:
            return
        for parameter, average in self.averages.items():
            self.trained.append(parameter.clone())
            parameter.copy_(average)

    @torch.no_grad()
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for parameter, trained in zip(self.averages, self.trained, strict=False):
            parameter.copy_(trained)
        self.trained = []

    def weights(self) -> dict[str, Any]:
        """The model's whole state dict, with the averages in it."""
        state = self.model.state_dict(keep_vars=True)
        return {
            key: self.averages.get(value, value).detach() if isinstance(value, Tensor) else value
            for key, value in state.items()
        }


Average = MovingAverage | ScheduleFreeAverage


def build_average(stage: Stage, model: nn.Module) -> Average | None:
    """Return the callback that keeps a second set of weights to validate and export, if the stage has one."""
    if is_schedule_free(stage):
        return ScheduleFreeAverage(model)
    return MovingAverage(stage.settings.ema, model) if stage.settings.ema else None
