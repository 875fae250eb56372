"""Makes Lightning's `StochasticWeightAveraging` resume, and its average the stage's result.

The callback counts on Lightning's own loop: it hands over its average after the point where a stage saves, takes an
extra epoch for BatchNorm's statistics, and picks up a restored state only at the start of an epoch.
"""

import logging
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError
from stagewise.training.lightning.stage_trainer import apply_batch_hooks
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.model.side_effects import without_side_effects

log = logging.getLogger(__name__)


class SwaAdapter:
    def __init__(self, callback: StochasticWeightAveraging, trainer: Trainer) -> None:
        self.callback, self.trainer = callback, trainer
        # Held back, as the callback would otherwise remove the schedulers before they are built and restored.
        self.scheduler_state, callback._scheduler_state = callback._scheduler_state, None
        module = trainer.lightning_module
        if callback.pl_module_contains_batch_norm(module) and not module.automatic_optimization:
            raise StagewiseError(
                "StochasticWeightAveraging cannot measure BatchNorm's statistics in a module that optimizes by hand, "
                "as its training_step would change the average. Use `ema` instead."
            )

    @classmethod
    def of(cls, trainer: Trainer) -> "SwaAdapter | None":
        """After the callbacks' states are restored."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        return next((cls(own, trainer) for own in callbacks if isinstance(own, StochasticWeightAveraging)), None)

    @property
    def has_begun(self) -> bool:
        """From then on, the trainer's scheduler is the callback's."""
        return self.callback._initialized or self.scheduler_state is not None

    def resume(self) -> None:
        """Let the callback take over the schedule as it had, in an epoch that it has already averaged."""
        if self.scheduler_state is None:
            return
        progress: Any = self.trainer.fit_loop.epoch_progress.current
        epoch, progress.processed = progress.processed, self.callback._latest_update_epoch
        groups = self.trainer.optimizers[0].param_groups
        rates = [group["lr"] for group in groups]
        self.callback._scheduler_state = self.scheduler_state
        self.callback.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
        progress.processed = epoch
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def take_average(self, epoch_of_batches: Iterable[Any], frozen: Collection[nn.Module], seed: int) -> None:
        if not self.has_begun:
            log.warning("The stage has ended before StochasticWeightAveraging began, so its result is no average.")
            return
        module = self.trainer.lightning_module
        assert self.callback._average_model is not None
        self.callback.transfer_weights(self.callback._average_model, module)
        norms = [own for own in module.modules() if isinstance(own, _BatchNorm) and own.training and own not in frozen]
        if norms and self.trainer.fit_loop.max_epochs != -1:  # as in Lightning, which otherwise knows no last epoch
            self._measure_statistics(norms, epoch_of_batches, seed)

    def _measure_statistics(self, norms: list[_BatchNorm], batches: Iterable[Any], seed: int) -> None:
        module = self.trainer.lightning_module
        step_arguments = self.trainer.fit_loop.epoch_loop._build_kwargs
        with without_side_effects(module), self.trainer.precision_plugin.train_step_context():
            for norm in norms:
                norm.reset_running_stats()
                norm.momentum = None
            for number, batch in enumerate(batches):
                reseed(derive_seed(seed, "statistics", number))
                batch = apply_batch_hooks(self.trainer, batch)
                if isinstance(module, SharedModule):
                    module.run_forward(batch)
                else:
                    module.training_step(*step_arguments(OrderedDict(), batch, number).values())
            measured = [dict(norm.named_buffers(recurse=False)) for norm in norms]
        with torch.no_grad():
            for norm, buffers in zip(norms, measured, strict=True):
                for name, value in buffers.items():
                    norm.get_buffer(name).copy_(value)
