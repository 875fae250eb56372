"""The shared module's loss and metrics over one pass through the evaluation sets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torchmetrics import Metric

from stagewise.config.instantiate import build_callable
from stagewise.config.schema.sections import metric_spec
from stagewise.config.tree import TARGET
from stagewise.training.losses.objectives import pick
from stagewise.training.losses.reductions import Term, watched

Pair = tuple[Any, Any]


@dataclass(frozen=True)
class _Total:
    """Of a loss or metric over several batches."""

    sum: Any = 0
    items: float = 0
    is_sum: bool = False

    @classmethod
    def of(cls, term: Term, samples: int) -> "_Total":
        value, count = torch.as_tensor(term.value).detach().double(), term.reduction.count(samples)
        if term.reduction.is_sum:
            return cls(value, 0, is_sum=True)
        return cls(value * count if count else torch.zeros_like(value), count)

    def __add__(self, other: "_Total") -> "_Total":
        return _Total(self.sum + other.sum, self.items + other.items, self.is_sum or other.is_sum)

    def value(self) -> Any:
        return self.sum if self.is_sum else self.sum / self.items


class EvaluationMetrics:
    def __init__(
        self, metrics: Mapping[str, dict[str, Any]], sets: Sequence[str], device: torch.device, sharded: bool
    ) -> None:
        """`sharded` says that other processes see the other batches."""
        self.sets, self.sharded = sets, sharded
        self.losses: dict[tuple[int | None, str], _Total] = {}  # by set and name; None stands for all sets
        self.means: dict[str, _Total] = {}
        self.parts = {name: {} if TARGET in entry else entry for name, entry in metrics.items()}
        self.metrics = [{name: build_callable(metric_spec(entry)) for name, entry in metrics.items()} for _ in sets]
        for metric in (metric for own in self.metrics for metric in own.values()):
            if isinstance(metric, nn.Module):
                metric.to(device)
            if isinstance(metric, Metric):
                metric.sync_on_compute = metric._to_sync = sharded

    def add(self, set_index: int, losses: Mapping[str, Term], whole: Pair, usual: Pair, samples: int) -> None:
        """`whole` is the output and the target; `usual`, the parts of them for a metric that names none."""
        for scope in (None, set_index) if len(self.sets) > 1 else (None,):
            for name, term in losses.items():
                self.losses[scope, name] = self.losses.get((scope, name), _Total()) + _Total.of(term, samples)
        for name, metric in self.metrics[set_index].items():
            prediction, target = (
                pick(whole[at], self.parts[name][side], side) if side in self.parts[name] else usual[at]
                for at, side in enumerate(("output", "target"))
            )
            if isinstance(metric, Metric):
                metric.update(prediction, target)
            else:
                mean, calls = watched(partial(metric, prediction, target), counts=True)
                total = _Total.of(Term(mean, calls.reduction_of(mean)), samples)
                key = self._name(name, set_index)
                self.means[key] = self.means.get(key, _Total()) + total

    def _over_processes(self, totals: Mapping[Any, _Total]) -> dict[Any, Tensor]:
        shares: list[Any] = [{key: replace(total, sum=total.sum.cpu()) for key, total in totals.items()}]
        if self.sharded:
            own, shares = shares[0], [None] * distributed.get_world_size()
            distributed.all_gather_object(shares, own)
        return {key: sum((share[key] for share in shares), _Total()).value() for key in totals}

    def results(self, with_total: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> dict[str, Tensor]:
        """`with_total` adds the loss to its terms."""
        terms, values = self._over_processes(self.losses), {}
        for scope in dict.fromkeys(scope for scope, _ in terms):
            losses = with_total({name: value for (own, name), value in terms.items() if own == scope})
            values.update({name if scope is None else self._name(name, scope): losses[name] for name in losses})
        values.update(self._over_processes(self.means))
        for set_index, metrics in enumerate(self.metrics):
            for name, metric in metrics.items():
                if isinstance(metric, Metric):
                    values[self._name(name, set_index)] = metric.compute()
        return dict(number for name, value in values.items() for number in _numbers(name, value))

    def _name(self, metric: str, set_index: int) -> str:
        return f"{metric}/{self.sets[set_index]}" if len(self.sets) > 1 else metric


def _numbers(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """A metric with several values gives name/0, name/1, ... or name/key."""
    if isinstance(value, Tensor) and value.numel() == 1:
        yield name, value.reshape(()).double()
    else:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}/{key}", item)
