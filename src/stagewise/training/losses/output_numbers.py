"""The single numbers that a model returns beside its loss, such as a reward. They are logged as means."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise.training.losses.reductions import Reduction, Term
from stagewise.training.parallel.device_gathering import gather_on_device
from stagewise.training.parallel.process_group import ProcessGroup

_COUNT = "_count"
_TAKEN_NAMES = ("loss", "loss_count", "token_count", "lr", "step", "epoch")


def numbers_in(output: Any) -> dict[str, Term]:
    """Return the numbers and the tensors without dimensions in a mapping, a named tuple or a dataclass.

    One that is named like `kl_count` says how many items `kl` is the mean of.
    """
    if not isinstance(output, Mapping):
        output = vars(output) if dataclasses.is_dataclass(output) else getattr(output, "_asdict", dict)()
    numbers = {
        name: value.detach().float() if isinstance(value, Tensor) else torch.tensor(float(value))
        for name, value in output.items()
        if isinstance(name, str) and name not in _TAKEN_NAMES
        if type(value) in (int, float) or (isinstance(value, Tensor) and not value.ndim and not value.is_complex())
    }
    counts = {name: float(numbers[name + _COUNT]) for name in numbers if name + _COUNT in numbers}
    of_counts = {name + _COUNT for name in counts}
    return {name: Term(value, Reduction(counts.get(name))) for name, value in numbers.items() if name not in of_counts}


class StepNumbers:
    """Collects the numbers of a step's micro-batches."""

    def __init__(self) -> None:
        self.own: list[dict[str, Term]] = []

    def add(self, numbers: dict[str, Term]) -> None:
        self.own.append(numbers)

    def take_means(self, process_group: ProcessGroup | None) -> dict[str, Any]:
        """Return the means over all processes, added in the order in which one process would. All call this."""
        own, self.own = self.own, []
        by_rank = [own]
        if process_group and process_group.size > 1:
            by_rank = gather_on_device(process_group, own) if any(process_group.sum_numbers([any(own)])) else []
        by_name: dict[str, list[tuple[Any, float]]] = defaultdict(list)
        for of_round in zip(*by_rank, strict=True):
            for name, term in (item for numbers in of_round for item in numbers.items()):
                if count := term.reduction.count(1):
                    by_name[name].append((term.value * count, count))
        return {
            name: sum(total for total, _ in parts) / sum(count for _, count in parts) for name, parts in by_name.items()
        }
