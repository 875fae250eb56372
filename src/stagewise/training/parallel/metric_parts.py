"""Extracts what one batch adds to a torchmetrics metric, so that other ranks can add it in batch order."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from stagewise.nested import tree_map

State = dict[str, Any]
_JOINS: dict[Any, Any] = {dim_zero_sum: torch.add, dim_zero_max: torch.maximum, dim_zero_min: torch.minimum}
_UPDATES = "_update_count"


def _reductions(metric: Metric) -> Mapping[str, Any]:
    return metric._reductions


def is_additive(metric: Metric) -> bool:
    """Whether the metric's state after two batches follows from its states after each alone."""
    if metric.full_state_update or metric.dist_sync_on_step:
        return False
    return all(
        reduction in ((dim_zero_cat, None) if isinstance(getattr(metric, name), list) else _JOINS)
        for name, reduction in _reductions(metric).items()
    )


def turn_off_syncing(metric: Metric) -> None:
    metric.sync_on_compute = metric._to_sync = False


def take_state(metric: Metric) -> State:
    """Return the metric's state, and leave it empty. Its own `reset` would also empty the metrics within it."""
    state = {name: getattr(metric, name) for name in (*_reductions(metric), _UPDATES)}
    for name, default in metric._defaults.items():
        setattr(metric, name, [] if isinstance(default, list) else default.to(state[name].device, copy=True))
    vars(metric).update({_UPDATES: 0, "_computed": None})
    return state


def set_state(metric: Metric, state: State) -> None:
    for name, value in {**state, "_computed": None}.items():
        setattr(metric, name, value)


def relink_collections(module: nn.Module) -> None:
    """A MetricCollection updates only one of the metrics that have equal states. Reading it passes that state on."""
    for part in module.modules():
        if isinstance(part, MetricCollection):
            part.values(copy_state=False)


def on_cpu(state: State) -> State:
    moved: State = _on_device(state, "cpu")
    return moved


def add_state(metric: Metric, state: State) -> None:
    for name, reduction in _reductions(metric).items():
        current = getattr(metric, name)
        if isinstance(current, list):
            setattr(metric, name, current + _on_device(state[name], "cpu" if metric.compute_on_cpu else metric.device))
        else:
            setattr(metric, name, _JOINS[reduction](current, state[name].to(current.device)))
    vars(metric).update({_UPDATES: metric.update_count + state[_UPDATES], "_computed": None})


def _on_device(value: Any, device: torch.device | str) -> Any:
    return tree_map(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, value)


class MetricParts:
    """While this is in use, the metrics hold only what the current batch has added."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.metrics = metrics
        self.before = [take_state(metric) for metric in metrics]
        self.obstacle: str | None = None  # the name of a metric that is not additive

    def take(self) -> dict[int, State]:
        """Take the states of the metrics that the last batch updated, by their index."""
        parts = {}
        for number, metric in enumerate(self.metrics):
            was_computed = metric._computed is not None
            if was_computed or (metric.update_count and not is_additive(metric)):
                self.obstacle = type(metric).__name__
            if metric.update_count:
                parts[number] = on_cpu(take_state(metric))
        return parts

    def put_back(self) -> None:
        for metric, state in zip(self.metrics, self.before, strict=True):
            set_state(metric, state)

    def add(self, parts: Mapping[int, State]) -> None:
        for number, state in parts.items():
            add_state(self.metrics[number], state)
