"""Weighs the losses of a step's micro-batches, so that their gradients add up to that of the undivided batch.

Lightning divides each loss by the passes of a process, and DDP by the processes. That is right where all
micro-batches hold equally many items. Every factor here is then exactly 1, and changes no bit.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.training.losses.reductions import Reduction

Counts = dict[str, float]  # by the name of a loss term


@dataclass(frozen=True)
class Weighting:
    """What one micro-batch's losses, and the gradients before it, are multiplied by."""

    factors: dict[str, float]  # for this micro-batch's terms
    rescale: float = 1  # for the gradients that this process has accumulated so far


@dataclass
class StepWeights:
    """Finds the factors for the micro-batches of one step, on one process."""

    passes: int
    processes: int
    sum_over_processes: Callable[[Counts], Counts]
    planned: Counts | None = None  # this process's items, if they were counted before the step
    seen: Counts = field(default_factory=dict)
    totals: Counts = field(default_factory=dict)
    unit: float = 0  # the count that has had the factor 1 so far
    labels_within: list[float] = field(default_factory=list)  # for a loss of several terms

    def weigh(self, reductions: Mapping[str, Reduction], *, is_last: bool) -> Weighting:
        """The factors for the next micro-batch, whose terms were reduced in these ways."""
        for reduction in reductions.values():
            if reduction.labels_within is not None:
                self._refuse_uneven(reduction.labels_within, is_last=is_last)
        counts = counts_of(reductions)
        self._add_counts(counts, is_last=is_last)
        micro_batches = self.passes * self.processes
        # Until the total is known, the largest count stands in for the mean one, which keeps gradients in range.
        units = {
            name: self.totals[name] / micro_batches if self.totals else max(self.unit, count)
            for name, count in counts.items()
        }
        factors = {}
        for name, count in counts.items():
            if reductions[name].is_sum:
                factors[name] = float(micro_batches)
            elif units[name]:
                factors[name] = count / units[name]
            else:  # a step without any item keeps its last loss, which is NaN as the undivided batch's would be
                factors[name] = 1.0 if is_last else 0.0
        if self.planned is not None or len(counts) > 1:
            return Weighting(factors)
        previous_unit = self.unit
        (self.unit,) = units.values()
        return Weighting(factors, previous_unit / self.unit if previous_unit else 1)

    def _add_counts(self, counts: Counts, *, is_last: bool) -> None:
        """Add to what this process has seen, and learn the step's totals as soon as they can be known."""
        self.seen = {name: self.seen.get(name, 0) + count for name, count in counts.items()}
        if self.planned is None:
            if is_last:
                self.totals = self.sum_over_processes(self.seen)
            return
        self.totals = self.totals or self.sum_over_processes(self.planned)
        if is_last and not all(math.isclose(self.planned[name], count) for name, count in self.seen.items()):
            raise StagewiseError(
                "The losses averaged other numbers of items than a count before the step had found, so this "
                "step cannot be divided. Remove loader.micro_batch_size, or mask the targets in the dataset."
            )

    def _refuse_uneven(self, labels: float, *, is_last: bool) -> None:
        """Raise unless all micro-batches hold equally many labels. A loss of several terms has no one count."""
        self.labels_within.append(labels)
        is_even = labels > 0
        if is_even and is_last:
            local = {"labels": sum(self.labels_within), "squares": sum(count**2 for count in self.labels_within)}
            sums = self.sum_over_processes(local)
            is_even = math.isclose(sums["labels"] ** 2, sums["squares"] * self.passes * self.processes)  # no variance
        if not is_even:
            raise StagewiseError(
                "The model's loss joins a mean over labels with other terms, and micro-batches differ in their count "
                "of labels, so this step cannot be divided. Train on one process without loader.micro_batch_size, or "
                "wrap the model to return `loss_count` beside `loss`, which weighs all terms by that count."
            )


def counts_of(reductions: Mapping[str, Reduction]) -> Counts:
    """Each term's items. A term has no count only where all micro-batches have equally many samples."""
    return {name: reduction.count(samples=1) for name, reduction in reductions.items()}


def scaled(loss: Tensor, factor: float) -> Tensor:
    """The loss times the factor, in at least 32 bits."""
    if factor == 1:
        return loss
    if factor == 0:
        return _zero_in_graph(loss)
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _zero_in_graph(loss: Tensor) -> Tensor:
    """A zero in place of a mean over no items, which is NaN, and so are its gradients.

    The zero depends on one of the loss's parameters, so that the backward pass still meets the other processes.
    """
    nodes, visited = [loss.grad_fn], set()
    while nodes:
        node: Any = nodes.pop()
        if isinstance(parameter := getattr(node, "variable", None), nn.Parameter):
            return parameter.reshape(-1)[:0].sum().to(loss.dtype)
        if node is not None and node not in visited:
            visited.add(node)
            nodes += [following for following, _ in node.next_functions]
    return torch.zeros_like(loss, requires_grad=True)
