"""The single numbers that a model returns beside its loss, such as a reward. They are logged as means."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise.training.parallel.device_gathering import gather_on_device
from stagewise.training.parallel.process_group import ProcessGroup

_TAKEN_NAMES = ("loss", "loss_count", "token_count", "lr", "step", "epoch")


def numbers_in(output: Any) -> dict[str, Tensor]:
    """Return the numbers and the tensors without dimensions in a mapping, a named tuple or a dataclass."""
    if not isinstance(output, Mapping):
        output = vars(output) if dataclasses.is_dataclass(output) else getattr(output, "_asdict", dict)()
    return {
        name: value.detach().float() if isinstance(value, Tensor) else torch.tensor(float(value))
        for name, value in output.items()
        if isinstance(name, str) and name not in _TAKEN_NAMES
        if type(value) in (int, float) or (isinstance(value, Tensor) and not value.ndim and not value.is_complex())
    }


class StepNumbers:
    """Collects the numbers of a step's micro-batches."""

    def __init__(self) -> None:
        self.own: list[dict[str, Tensor]] = []

    def add(self, numbers: dict[str, Tensor]) -> None:
        self.own.append(numbers)

    def take_means(self, process_group: ProcessGroup | None) -> dict[str, Tensor]:
        """Return the means over all processes, added in the order in which one process would. All call this."""
        own, self.own = self.own, []
        by_rank = [own]
        if process_group and process_group.size > 1:
            by_rank = gather_on_device(process_group, own) if any(process_group.sum_numbers([any(own)])) else []
        by_name = defaultdict(list)
        for of_round in zip(*by_rank, strict=True):
            for name, value in (item for numbers in of_round for item in numbers.items()):
                by_name[name].append(value)
        return {name: sum(values[1:], values[0]) / len(values) for name, values in by_name.items()}
