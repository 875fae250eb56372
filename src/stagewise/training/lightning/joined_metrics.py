"""Gives the torchmetrics that training updates the state that they would have on one process.

Each update is noted with what it adds. After a step, all processes apply all notes in the order of the micro-batches.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torchmetrics import Metric

from stagewise.patches.replacing import replaced
from stagewise.training.lightning.joined_logs import HOOKS_OF_A_MICRO_BATCH
from stagewise.training.parallel import metric_parts
from stagewise.training.parallel.metric_parts import State
from stagewise.training.parallel.process_group import ProcessGroup

Update = tuple[str, State | None]
"""A metric's path, and what was added to it. None stands for a reset."""


class JoinedMetrics:
    """A metric whose batches do not add up is left to torchmetrics, which joins the processes' states at the end."""

    def __init__(self, module: LightningModule, process_group: ProcessGroup) -> None:
        self.module = module
        self.process_group = process_group
        self.metrics = {
            path: part
            for path, part in module.named_modules()
            if isinstance(part, Metric) and metric_parts.is_additive(part) and part.metric_state
        }
        self.whole: set[str] = set()  # those that hold the batches of all processes
        self.rounds: list[list[Update]] = []
        self.before_step: dict[str, State] = {}
        self.busy: set[str] = set()  # a metric's `forward` calls its `update` and its `reset`

    @contextmanager
    def noting_round(self) -> Iterator[None]:
        self.rounds.append([])
        with ExitStack() as patches:
            patches.enter_context(self.unsynced())
            for path, metric in self.metrics.items():
                for name in ("forward", "update", "reset"):
                    noted = partial(self._noted, path, getattr(metric, name), name == "reset")
                    patches.enter_context(replaced(metric, name, noted))
            yield

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        """Around all that may compute a metric."""
        with ExitStack() as patches:
            for path in self.whole:
                patches.enter_context(replaced(self.metrics[path], "distributed_available_fn", lambda: False))
            yield

    def _noted(self, path: str, method: Callable[..., Any], resets: bool, /, *args: Any, **kwargs: Any) -> Any:
        if path in self.busy or not self.rounds:
            return method(*args, **kwargs)
        metric = self.metrics[path]
        before = metric_parts.take_state(metric)
        self.before_step.setdefault(path, before)
        self.busy.add(path)
        try:
            output = method(*args, **kwargs)
        finally:
            self.busy.remove(path)
        added = None if resets else metric_parts.take_state(metric)
        if added:
            metric_parts.set_state(metric, before)
            metric_parts.add_state(metric, added)
        # One process runs the hooks around the optimizer's step once, after the last micro-batch.
        is_last_rank = self.process_group.rank == self.process_group.size - 1
        if is_last_rank or self.module._current_fx_name in HOOKS_OF_A_MICRO_BATCH:
            self.rounds[-1].append((path, added))
        return output

    def take_rounds(self) -> list[list[Update]]:
        """Return this process's notes, and undo what they say."""
        for path, state in self.before_step.items():
            metric_parts.set_state(self.metrics[path], state)
        rounds, self.rounds, self.before_step = self.rounds, [], {}
        return rounds

    def apply(self, updates: list[Update]) -> None:
        for path, added in updates:
            self.whole.add(path)
            if added is None:
                metric_parts.take_state(self.metrics[path])
            else:
                metric_parts.add_state(self.metrics[path], added)
        if updates:
            metric_parts.relink_collections(self.module)
