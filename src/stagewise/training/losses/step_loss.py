"""Weights the losses of a step's micro-batches, so that their sum and its gradient equal the undivided batch's.

Lightning divides each loss by a rank's number of micro-batches, and DDP by the number of ranks. That is correct if all
micro-batches hold equally many items. Every factor here is then exactly 1, and changes no bit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.training.losses.reductions import Reduction, Term
from stagewise.training.parallel.device_gathering import gather_on_device
from stagewise.training.parallel.process_group import ProcessGroup

Counts = dict[str, float]  # by the name of a loss term
Terms = Mapping[str, Term]
_NUMBERS_OF_A_TERM = 4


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
    unit: float = 0  # the count that currently gets the factor 1
    labels_within: list[float] = field(default_factory=list)  # for a loss of several terms

    def weigh(self, reductions: Mapping[str, Reduction], *, is_last: bool) -> Weighting:
        """Return the factors for the next micro-batch, whose terms have these reductions."""
        for reduction in reductions.values():
            if reduction.labels_within is not None:
                self._refuse_uneven(reduction.labels_within, is_last=is_last)
        counts = counts_of(reductions)
        self._add_counts(counts, is_last=is_last)
        micro_batches = self.passes * self.processes
        # Until the total is known, use the largest count in place of the mean, which keeps gradients in range.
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
                "The losses averaged a different number of items than was counted before the step, so this "
                "step cannot be divided. Remove loader.micro_batch_size, or mask the targets in the dataset."
            )

    def _refuse_uneven(self, labels: float, *, is_last: bool) -> None:
        """Raise unless all micro-batches hold equally many labels, as a loss of several terms has no single count."""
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
    """Return each term's number of items. A term lacks a count only if all micro-batches are equally large."""
    return {name: reduction.count(samples=1) for name, reduction in reductions.items()}


def scaled(loss: Tensor, factor: float) -> Tensor:
    """The loss times the factor, in at least 32 bits."""
    if factor == 1:
        return loss
    if factor == 0:
        return _zero_in_graph(loss)
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _zero_in_graph(loss: Tensor) -> Tensor:
    """Return a zero to replace a mean over no items, whose value and gradients are NaN.

    The zero depends on one of the loss's parameters, so that the backward pass still syncs with the other ranks.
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


class StepLoss:
    """The loss of one step. `totals` holds each loss, weighted and summed over the micro-batches so far."""

    def __init__(
        self, weights: StepWeights | None, with_total: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    ) -> None:
        """An undivided batch needs no `weights`. `with_total` adds the loss to its terms."""
        self.weights = weights
        self.with_total = with_total
        self.totals: dict[str, Tensor] = {}

    def add(self, terms: Terms, *, is_last: bool) -> tuple[Tensor, float]:
        """Return the loss for the micro-batch's backward pass, and the factor for the gradients accumulated so far."""
        values, rescale = {name: term.value for name, term in terms.items()}, 1.0
        if self.weights:
            weighting = self.weights.weigh({name: term.reduction for name, term in terms.items()}, is_last=is_last)
            values = {name: scaled(value, weighting.factors[name]) for name, value in values.items()}
            rescale = weighting.rescale
        losses = self.with_total(values)
        loss = losses["loss"]
        if rescale != 1:  # so that the micro-batches' losses add up to the step's
            loss = loss + self.totals["loss"] * (rescale - 1)
            self.totals = {name: total * rescale for name, total in self.totals.items()}
        self.totals = {name: value.detach().float() + self.totals.get(name, 0) for name, value in losses.items()}
        return loss, rescale

    def add_round(self, terms: Terms, process_group: ProcessGroup, *, is_last: bool) -> tuple[Tensor, list[float]]:
        """Add each rank's micro-batch in turn. Return this rank's loss, and every rank's rescale factor."""
        added = []
        for rank, gathered in enumerate(_gather(terms, process_group)):
            of_rank = terms if rank == process_group.rank else gathered
            added.append(self.add(of_rank, is_last=is_last and rank == process_group.size - 1))
        return added[process_group.rank][0], [rescale for _, rescale in added]


def _gather(terms: Terms, process_group: ProcessGroup) -> Sequence[Terms]:
    """Gather all ranks' terms. On the CPU they are sent as plain numbers, in one collective instead of two."""
    if process_group.accelerator == "cuda":
        detached = {name: Term(term.value.detach(), term.reduction) for name, term in terms.items()}
        return gather_on_device(process_group, detached)
    by_rank = process_group.gather_numbers([number for term in terms.values() for number in _as_numbers(term)])
    return [_from_numbers(numbers, like=terms) for numbers in by_rank]


def _as_numbers(term: Term) -> list[float]:
    """Flatten a term to numbers, with NaN for None."""
    counts = (term.reduction.items, term.reduction.labels_within)
    return [term.value.item(), term.reduction.is_sum, *(math.nan if count is None else count for count in counts)]


def _from_numbers(numbers: list[float], like: Terms) -> Terms:
    terms = {}
    for (name, own), at in zip(like.items(), range(0, len(numbers), _NUMBERS_OF_A_TERM), strict=True):
        value, is_sum, *counts = numbers[at : at + _NUMBERS_OF_A_TERM]
        items, labels_within = (None if math.isnan(count) else count for count in counts)
        terms[name] = Term(torch.full_like(own.value, value), Reduction(items, bool(is_sum), labels_within))
    return terms
