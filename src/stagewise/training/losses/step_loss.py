"""Adds up the losses of a step's micro-batches, each with its share of the step."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from stagewise.training.losses.reductions import Reduction, Term
from stagewise.training.losses.step_weights import StepWeights, scaled
from stagewise.training.parallel.device_gathering import gather_on_device
from stagewise.training.parallel.process_group import ProcessGroup

Terms = Mapping[str, Term]
_NUMBERS_OF_A_TERM = 4


class StepLoss:
    """One step's. `totals` holds each loss, weighted and summed over the micro-batches so far."""

    def __init__(
        self, weights: StepWeights | None, with_total: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    ) -> None:
        """An undivided batch needs no `weights`. `with_total` adds the loss to its terms."""
        self.weights = weights
        self.with_total = with_total
        self.totals: dict[str, Tensor] = {}

    def add(self, terms: Terms, *, is_last: bool) -> tuple[Tensor, float]:
        """The loss for the micro-batch's backward pass, and the factor for the gradients before it."""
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
        """Add each process's micro-batch in turn. Returns this one's loss, and the factors of all."""
        added = []
        for rank, gathered in enumerate(_gather(terms, process_group)):
            of_rank = terms if rank == process_group.rank else gathered
            added.append(self.add(of_rank, is_last=is_last and rank == process_group.size - 1))
        return added[process_group.rank][0], [rescale for _, rescale in added]


def _gather(terms: Terms, process_group: ProcessGroup) -> Sequence[Terms]:
    """On the CPU they travel as plain numbers, which takes one exchange and not two."""
    if process_group.accelerator == "cuda":
        detached = {name: Term(term.value.detach(), term.reduction) for name, term in terms.items()}
        return gather_on_device(process_group, detached)
    by_rank = process_group.gather_numbers([number for term in terms.values() for number in _as_numbers(term)])
    return [_from_numbers(numbers, like=terms) for numbers in by_rank]


def _as_numbers(term: Term) -> list[float]:
    """NaN stands for None."""
    counts = (term.reduction.items, term.reduction.labels_within)
    return [term.value.item(), term.reduction.is_sum, *(math.nan if count is None else count for count in counts)]


def _from_numbers(numbers: list[float], like: Terms) -> Terms:
    terms = {}
    for (name, own), at in zip(like.items(), range(0, len(numbers), _NUMBERS_OF_A_TERM), strict=True):
        value, is_sum, *counts = numbers[at : at + _NUMBERS_OF_A_TERM]
        items, labels_within = (None if math.isnan(count) else count for count in counts)
        terms[name] = Term(torch.full_like(own.value, value), Reduction(items, bool(is_sum), labels_within))
    return terms
