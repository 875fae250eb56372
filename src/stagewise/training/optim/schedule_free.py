"""Schedule-free optimizers, which train one set of weights and are evaluated at another."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from stagewise.config.instantiate import locate
from stagewise.config.tree import TARGET
from stagewise.errors import ConfigError
from stagewise.plan.fingerprints import optimizer_specs
from stagewise.plan.stages import Stage


def _has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def is_schedule_free(stage: Stage) -> bool:
    """Whether one of the config's optimizers is. A LightningModule switches its own."""
    settings = stage.settings
    if not any(_has_modes(locate(scope["optimizer"][TARGET])) for scope in optimizer_specs(settings).values()):
        return False
    if settings.ema:
        raise ConfigError(f"{stage.where('ema')} would average what a schedule-free optimizer has averaged. Remove it.")
    if settings.trainer.strategy == "zero" or settings.is_sharded:
        raise ConfigError(f"{stage.where('trainer', 'strategy')} cannot shard a schedule-free optimizer. Use ddp.")
    return True


class ScheduleFreeAverage(Callback):
    """Puts the optimizers' average into the model for validation, and gives it for the result."""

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
        """The optimizer's own way back rounds, so the trained weights are put back from copies."""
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
