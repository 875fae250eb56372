"""Detects when the user's step queries or communicates with other processes, even in a single-process run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch.distributed import distributed_c10d

from stagewise.patches.replacing import replaced

# Queries by these packages do not affect the result, or are made independent of the process count.
_FRAMEWORKS = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "stagewise",
    "torchmetrics",
    "transformers",
    "accelerate",
    "peft",
)


def _called_by_user(frame: Any) -> str | None:
    """Return the name of the called torch.distributed function, or ""; None if a framework made the call."""
    called = None
    while frame and str(frame.f_globals.get("__name__")).startswith("torch.distributed"):
        called, frame = frame.f_code.co_name, frame.f_back
    is_framework = frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAMEWORKS
    return None if is_framework else called or ""


@contextmanager
def recording_distributed_calls(trainer: Trainer) -> Iterator[list[str]]:
    """Context that yields a list of the distributed functions and properties that are used inside it."""
    queries: list[str] = []

    def noted(name: str, function: Callable[..., Any], *, always: bool = False) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            called = _called_by_user(sys._getframe(1))
            if always or called is not None:
                queries.append(f"{name}.{called}" if called else name)
            return function(*args, **kwargs)

        return call

    with ExitStack() as patches:
        # Each function of torch.distributed that has no group looks up the default one.
        watched = [(distributed_c10d._World, "default_pg", "torch.distributed"), (Trainer, "world_size", "world_size")]
        for owner, attribute, name in watched:
            plain = vars(owner)[attribute]
            setattr(owner, attribute, property(noted(name, plain.fget), plain.fset))
            patches.callback(setattr, owner, attribute, plain)
        for name in ("all_gather", "reduce", "broadcast"):
            method = noted(name, getattr(trainer.strategy, name), always=name == "all_gather")
            patches.enter_context(replaced(trainer.strategy, name, method))
        yield queries


@contextmanager
def as_other_process(trainer: Trainer) -> Iterator[None]:
    """Context in which the trainer reports rank 1, and one more accumulated micro-batch."""
    with ExitStack() as patches:
        for name in ("global_rank", "local_rank"):
            patches.callback(setattr, Trainer, name, vars(Trainer)[name])
            setattr(Trainer, name, property(lambda trainer: 1))
        patches.enter_context(replaced(trainer, "accumulate_grad_batches", trainer.accumulate_grad_batches + 1))
        yield
