"""Several models as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn


class Ensemble(nn.Module):
    """The mean of its members' outputs; for a classifier, of their logits."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _mean([member(*args, **kwargs) for member in self.members])


def _mean(outputs: Sequence[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: _mean([output[key] for output in outputs]) for key in first}
    if isinstance(first, list | tuple):
        return [_mean(parts) for parts in zip(*outputs, strict=True)]
    return torch.stack(list(outputs)).mean(0) if isinstance(first, torch.Tensor) else first
