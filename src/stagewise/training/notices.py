"""What a user should know when a stage starts: above all, where exactness cannot hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.config.schema.batch_sizes import smaller_micro_batch
from stagewise.config.schema.settings import Settings
from stagewise.data.position import BatchLayout
from stagewise.data.seeds import private_generators
from stagewise.errors import some_of

_INEXACT = "An exact resume cannot be promised"


def monitored_metrics(trainer: Trainer) -> list[str]:
    """The metrics by which a scheduler or a callback steers training; "" for one that does not say which."""
    schedulers = [
        c for c in trainer.lr_scheduler_configs if c.reduce_on_plateau or isinstance(c.scheduler, ReduceLROnPlateau)
    ]
    callbacks = [c for c in trainer.callbacks if getattr(c, "monitor", None) and not isinstance(c, Checkpoint)]  # type: ignore[attr-defined]
    return [str(watcher.monitor or "") for watcher in (*schedulers, *callbacks)]


def inexactness(trainer: Trainer, settings: Settings, steered_by_validation: bool) -> Iterator[str]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if names := [name for holder in (trainer.lightning_module, *callbacks) for name in private_generators(holder)]:
        yield f"{_INEXACT}, unless its state is saved: {some_of(names)} is a random generator of its own."
    if steered_by_validation and settings.validation.every_minutes:
        yield f"{_INEXACT}: training depends on validation, and validation.every_minutes on the clock."
    if settings.stopping.max_minutes:
        yield f"{_INEXACT} if stopping.max_minutes ends the stage: that goes by the clock."
    if any(isinstance(callback, Timer) for callback in callbacks):
        yield f"{_INEXACT}: the Timer callback ends training by the clock."
    if trainer.strategy.root_device.type == "cuda" and not settings.trainer.deterministic:
        yield f"{_INEXACT} on a GPU without trainer.deterministic: the last bits may differ."


def changed_conditions(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    if changes := [
        f"{key} was {before[key]} and is {now[key]}" for key in now if before.get(key, now[key]) != now[key]
    ]:
        yield f"Since the checkpoint, {'; '.join(changes)}. Steps see the same samples, but the bits will differ."


def out_of_memory(error: Exception, layout: BatchLayout | None) -> str:
    remedy = "Use a lower trainer.precision, trainer.strategy: zero, or a GPU with more memory."
    if layout and layout.micro_batch_size > 1:
        size = smaller_micro_batch(layout.batch_size // layout.processes, layout.micro_batch_size // 2 + 1)
        remedy = (
            f"Set loader.micro_batch_size to {size}; it is {layout.micro_batch_size}. "
            "The batch size stays as it is, and the stage carries on from its checkpoint."
        )
    return f"{'. '.join(str(error).splitlines()[0].split('. ')[:2]).rstrip('.')}. {remedy}"
