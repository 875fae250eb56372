"""Adds a block's gradients to each process's share of them, in the place of FSDP's own reduce-scatter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed, nn

from stagewise.training.parallel.gradient_sums import add_in_order


@dataclass
class SumSettings:
    """What all blocks' sums share."""

    is_ordered: bool
    rescales: Sequence[float] = field(default_factory=list)  # of this round; see `add_in_order`


class ShareSum:
    """FSDP makes the gradients views of the output, so the last output is the running total."""

    def __init__(self, parameters: list[nn.Parameter], settings: SumSettings) -> None:
        self.parameters = parameters
        self.settings = settings
        self.total: Tensor | None = None

    def forget_cleared_total(self) -> None:
        if all(parameter.grad is None for parameter in self.parameters):
            self.total = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self.forget_cleared_total()
        total, rescales = self.total, self.settings.rescales
        if total is not None and total.shape != output_tensor.shape:  # other parameters train than in the last step
            total = None
        if self.settings.is_ordered:
            received = torch.empty_like(input_tensor)
            distributed.all_to_all_single(received, input_tensor, group=group)
            output_tensor.copy_(add_in_order(total, received.view(group.size(), -1), rescales))
        else:
            if (later := math.prod(rescales[group.rank() + 1 :])) != 1:
                input_tensor.mul_(later)
            distributed.reduce_scatter(output_tensor, list(input_tensor.chunk(group.size())), group=group)
            if total is not None:
                output_tensor.add_(total, alpha=math.prod(rescales))
        self.total = output_tensor
        for parameter in self.parameters:  # or FSDP would add the new total to the old one
            parameter.grad = None
