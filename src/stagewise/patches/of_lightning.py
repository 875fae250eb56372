"""Patches of Lightning, for behaviour that it offers no hook for. Each wrapper gets the original as first argument."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.fabric.utilities import registry
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_only

from stagewise.patches.replacing import replace, replaced

Wrapper = Callable[..., Any]


def wrap_backward(plugin: Precision, wrapper: Wrapper) -> None:
    replace(plugin, "backward", functools.partial(wrapper, plugin.backward))


def replace_clipping(plugin: Precision, by_norm: Callable[..., None], by_value: Callable[..., None]) -> None:
    replace(plugin, "clip_grad_by_norm", by_norm)
    replace(plugin, "clip_grad_by_value", by_value)


def wrap_configure_model(strategy: Strategy, context: Callable[[], AbstractContextManager[Any]]) -> None:
    replace(strategy, "model_sharded_context", context)


def wrapping_training_step(strategy: Strategy, wrapper: Wrapper) -> AbstractContextManager[None]:
    return replaced(strategy, "training_step", functools.partial(wrapper, strategy.training_step))


def wrap_log_hyperparams(logger: Logger, wrapper: Wrapper) -> None:
    replace(logger, "log_hyperparams", functools.partial(wrapper, logger.log_hyperparams))


def skip_setup(owner: LightningModule | LightningDataModule) -> None:
    replace(owner, "setup", _do_nothing)


@contextmanager
def without_logging(module: LightningModule) -> Iterator[None]:
    with replaced(module, "log", _do_nothing), replaced(module, "log_dict", _do_nothing):
        yield


def exclude_logging_from_compilation(module: LightningModule) -> None:
    """The compiler fails where `log` inspects the running hook."""
    replace(module, "log", torch.compiler.disable(module.log))
    replace(module, "log_dict", torch.compiler.disable(module.log_dict))


def cache_entry_points() -> None:
    """Cache the search for callback entry points, which each new Trainer repeats over all installed packages."""
    cached = functools.cache(vars(registry)["entry_points"])
    cached(group="lightning.pytorch.callbacks_factory")
    replace(registry, "entry_points", cached)


def set_rank(rank: int) -> None:
    """Lightning reads the rank once, when it is imported, which in a forked job is too early."""
    replace(rank_zero_only, "rank", rank)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
