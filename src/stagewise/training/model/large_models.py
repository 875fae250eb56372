"""Applies `trainer.recompute` and `trainer.shard`, which both name modules of the user's model."""

import logging
from collections.abc import Sequence

from lightning.pytorch import LightningModule
from torch import nn

from stagewise.errors import ConfigError, did_you_mean, some_of
from stagewise.plan.stages import Stage
from stagewise.training.model.train_module import user_model
from stagewise.training.parallel.fsdp.wrap_policy import entries_of_lists, self_contained
from stagewise.training.parallel.recomputing import recompute
from stagewise.weights.loading.matching import matching_keys

log = logging.getLogger(__name__)


def _named_modules(model: nn.Module, stage: Stage, key: str, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """Return the modules that the patterns match. As `*` also matches dots, each takes only its outermost matches."""
    modules = {name: module for name, module in model.named_modules() if name}
    found = {}
    for pattern in patterns:
        names = matching_keys(modules, [pattern])
        where = f'{stage.where()} has "{pattern}" under trainer.{key}'
        if not names:
            hint = did_you_mean(pattern, modules) or f" Its modules are: {some_of(modules)}."
            raise ConfigError(f"{where}, which matches no module of the model.{hint}")
        for name in names:
            if any(name.startswith(f"{outer}.") for outer in names):
                continue
            if type(modules[name]).forward is nn.Module.forward:
                raise ConfigError(f'{where}, but {name} is never called. For its entries, write "{name}.*".')
            found[name] = modules[name]
    return found


def apply_recompute(module: LightningModule, stage: Stage) -> None:
    for part in _named_modules(user_model(module), stage, "recompute", stage.settings.trainer.recompute).values():
        recompute(part)


def blocks_to_shard(module: LightningModule, stage: Stage) -> dict[str, nn.Module]:
    """Return the modules that are gathered one at a time. All other weights are gathered together, for a whole pass."""
    model, patterns = user_model(module), stage.settings.trainer.shard
    named = dict(entries_of_lists(model)) if patterns is None else _named_modules(model, stage, "shard", patterns)
    blocks = self_contained(module, named)
    if patterns and (
        left := [name for name in named if name not in blocks and any(True for _ in named[name].parameters())]
    ):
        log.warning(
            "These modules are gathered with the rest, as their weights are tied or adapted: %s.", some_of(left)
        )
    if blocks:
        log.info("fsdp gathers %d module(s) one at a time: %s.", len(blocks), some_of(blocks, 3))
    elif patterns is None:
        log.warning("The model has no list of blocks, so fsdp gathers all of it at once. Name some in trainer.shard.")
    return blocks
