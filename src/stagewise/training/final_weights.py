"""Weights that change when training ends: the average of `StochasticWeightAveraging`, and what `on_train_end` does."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from stagewise.config.schema.settings import Settings
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError, some_of
from stagewise.training.lightning.internals import apply_batch_hooks, overridden_anywhere
from stagewise.training.lightning.stage_trainer import StageTrainer
from stagewise.training.lightning.stock_callbacks import SwaAdapter
from stagewise.training.model.side_effects import without_side_effects
from stagewise.training.model.train_module import train_module
from stagewise.training.state.checkpointer import Checkpointer
from stagewise.user_state.snapshot import Snapshot

log = logging.getLogger(__name__)


@contextmanager
def taking_final_weights(checkpointer: Checkpointer) -> Iterator[None]:
    """Context around `on_train_end` that adds its weight changes to the result, except for a step like `base@4000`."""
    context = checkpointer.context
    if not overridden_anywhere(context.trainer, "on_train_end") or context.loop.step == context.stage.stops_at:
        yield
        return
    snapshot = Snapshot({"": context.module}, weights=True)
    yield
    keys = [".".join(change).lstrip(".") for change in snapshot.changes() if snapshot.is_tensor_of_module(change)]
    state = context.module.state_dict() if keys else {}
    changed = {key: state[key] for key in keys if key in state}
    if changed and context.stage.settings.is_sharded and context.process_group.size > 1:
        raise StagewiseError(
            f"on_train_end changes {some_of(changed, 3)}, but under fsdp the change cannot be saved. "
            "Change what is saved in on_save_checkpoint, or use trainer.strategy: zero."
        )
    if changed:
        checkpointer.take_final_weights(changed)


def take_swa_average(
    swa: SwaAdapter, settings: Settings, epoch_of_batches: Iterable[Any], kept_in_eval: Collection[nn.Module]
) -> None:
    """Put the average into the module, after the last step and before the last save."""
    if not swa.has_begun:
        log.warning("The stage ended before StochasticWeightAveraging began, so its weights are not averaged.")
        return
    swa.copy_average_to_module()
    norms = [
        module
        for module in swa.trainer.lightning_module.modules()
        if isinstance(module, _BatchNorm) and module.training and module not in kept_in_eval
    ]
    counts_epochs = swa.trainer.limits()["max_epochs"] != -1  # otherwise Lightning skips the statistics
    if norms and counts_epochs:
        _measure_statistics(swa.trainer, norms, epoch_of_batches, settings.seed)


def _measure_statistics(trainer: StageTrainer, norms: list[_BatchNorm], batches: Iterable[Any], seed: int) -> None:
    """Set the running statistics of `norms` to their mean over the batches, and change nothing else."""
    module = trainer.lightning_module
    with without_side_effects(module), trainer.precision_plugin.train_step_context():
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        for number, loaded in enumerate(batches):
            reseed(derive_seed(seed, "statistics", number))
            batch = apply_batch_hooks(trainer, loaded)
            train_module(module).forward_pass(batch, number)
        measured = [{name: one.clone() for name, one in norm.named_buffers(recurse=False)} for norm in norms]
    with torch.no_grad():
        for norm, buffers in zip(norms, measured, strict=True):
            for name, value in buffers.items():
                norm.get_buffer(name).copy_(value)
