"""Gives the torchmetrics that training updates the state that they would have on one process.

What each update adds is recorded. After a step, all ranks apply all records in micro-batch order.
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
"""A metric's path, and what was added to it. None means a reset."""


class JoinedMetrics:
    """Joins the additive metrics. The others are left to torchmetrics, which syncs their states at the end."""

    def __init__(self, module: LightningModule, process_group: ProcessGroup) -> None:
        self.module = module
        self.process_group = process_group
        self.metrics = {
            path: part
            for path, part in module.named_modules()
            if isinstance(part, Metric) and metric_parts.is_additive(part) and part.metric_state
        }
        self.whole: set[str] = set()  # the metrics that hold the batches of all ranks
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
        """Context in which the joined metrics do not sync. Use it wherever a metric may be computed."""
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
        # A single process would run the optimizer's hooks once, after the last micro-batch.
        is_last_rank = self.process_group.rank == self.process_group.size - 1
        if is_last_rank or self.module._current_fx_name in HOOKS_OF_A_MICRO_BATCH:
            self.rounds[-1].append((path, added))
        return output

    def take_rounds(self) -> list[list[Update]]:
        """Return this rank's recorded updates, and undo them."""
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
