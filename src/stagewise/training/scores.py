"""The shared module's loss and metrics over one pass through the evaluation sets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torchmetrics import Metric

from stagewise.config.experiments import metric_spec
from stagewise.config.objects import build_callable
from stagewise.config.tree import TARGET
from stagewise.training.objectives import pick

Pair = tuple[Any, Any]


class Scores:
    def __init__(
        self, metrics: Mapping[str, dict[str, Any]], sets: Sequence[str], device: torch.device, sharded: bool
    ) -> None:
        """`sharded` says that other processes see the other batches."""
        self.sets, self.sharded = sets, sharded
        self.sums: dict[str, Tensor] = {}
        self.samples: dict[str, int] = {}
        self.parts = {name: {} if TARGET in entry else entry for name, entry in metrics.items()}
        self.metrics = [{name: build_callable(metric_spec(entry)) for name, entry in metrics.items()} for _ in sets]
        for metric in (metric for own in self.metrics for metric in own.values()):
            if isinstance(metric, nn.Module):
                metric.to(device)
            if isinstance(metric, Metric):
                metric.sync_on_compute = metric._to_sync = sharded

    def add(self, set_index: int, losses: Mapping[str, Tensor], whole: Pair, usual: Pair, samples: int) -> None:
        """`whole` is the output and the target; `usual`, the parts of them for a metric that names none."""
        means = {**losses, **{self._name(name, set_index): loss for name, loss in losses.items()}}
        for name, metric in self.metrics[set_index].items():
            prediction, target = (
                pick(whole[at], self.parts[name][side], side) if side in self.parts[name] else usual[at]
                for at, side in enumerate(("output", "target"))
            )
            if isinstance(metric, Metric):
                metric.update(prediction, target)
            else:
                means[self._name(name, set_index)] = metric(prediction, target)
        for name, mean in means.items():
            self.sums[name] = self.sums.get(name, 0) + torch.as_tensor(mean).detach().double() * samples
            self.samples[name] = self.samples.get(name, 0) + samples

    def results(self) -> dict[str, Tensor]:
        shares: list[Any] = [{name: (total.cpu(), self.samples[name]) for name, total in self.sums.items()}]
        if self.sharded:
            own, shares = shares[0], [None] * distributed.get_world_size()
            distributed.all_gather_object(shares, own)
        values = {
            name: sum(share[name][0] for share in shares) / sum(share[name][1] for share in shares)
            for name in self.sums
        }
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
