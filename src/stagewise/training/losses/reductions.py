"""Finds how many items a loss averages, which is needed to combine the micro-batches' losses into the batch's.

PyTorch's own losses are recognized by their class. In other code, the calls of `torch.nn.functional` are watched.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stagewise.errors import StagewiseError
from stagewise.runtime import devices
from stagewise.training.losses.host_labels import repeat_on_host

_OVER_LABELS = (functional.cross_entropy, functional.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
_OVER_WEIGHTS = (functional.mse_loss, functional.l1_loss)
_FUNCTIONS = (
    *(functional.cross_entropy, functional.nll_loss, functional.mse_loss, functional.l1_loss),
    *(functional.smooth_l1_loss, functional.huber_loss, functional.kl_div, functional.poisson_nll_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, functional.soft_margin_loss),
    *(functional.multi_margin_loss, functional.multilabel_soft_margin_loss, functional.gaussian_nll_loss),
)
_CASTS = (Tensor.float, Tensor.to, Tensor.mean, Tensor.squeeze, Tensor.clone, torch.mean)
_BY_A_NUMBER = ("mul", "mul_", "__mul__", "__rmul__", "div", "div_", "__truediv__")


@dataclass(frozen=True)
class Reduction:
    """How a loss has reduced its items to one number. By default, it is the mean over the samples."""

    items: float | None = None
    is_sum: bool = False
    labels_within: float | None = field(default=None, compare=False)  # labels of a loss that also has other terms

    def count(self, samples: float) -> float:
        return samples if self.items is None else self.items


@dataclass(frozen=True)
class Term:
    """One term of the loss, for one micro-batch."""

    value: Tensor
    reduction: Reduction = Reduction()


def counted_term(value: Tensor, count: Any) -> Term:
    """Return the term of a loss that reports how many items it averaged."""
    count = devices.checked_on_host(count) if isinstance(count, Tensor) else count
    is_number = isinstance(count, int | float) or (isinstance(count, Tensor) and count.numel() == 1)
    if not (is_number and isinstance(value, Tensor) and value.numel() == 1 and 0 <= float(count) < float("inf")):
        raise StagewiseError("A loss with a count is two numbers: the mean, and how many items it is the mean of.")
    return Term(value, Reduction(float(count)))


def is_pytorchs_own(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return function.func in _FUNCTIONS
    return type(function).__module__ == nn.modules.loss.__name__


def reduction_from_target(function: Any, target: Any) -> Reduction | None:
    """Return the reduction of a built-in PyTorch loss, whose count follows from the target. None for other losses."""
    if not (isinstance(target, Tensor) and is_pytorchs_own(function)):
        return None
    if isinstance(function, functools.partial):
        return _as_reduction(_items(function.func, target, function.keywords))
    options = {name: getattr(function, name, None) for name in ("reduction", "weight", "ignore_index")}
    return _as_reduction(_items(type(function), target, options))


def _items(kind: Any, target: Tensor, options: Mapping[str, Any]) -> Any:
    """Return what the loss divides by, or a fixed multiple of that; None if it only sums."""
    reduction, weight = options.get("reduction", "mean"), options.get("weight")
    if reduction == "sum" or options.get("size_average") is False:
        return None
    if reduction == "batchmean":
        return len(target)
    if reduction == "mean" and kind in _OVER_LABELS and not target.is_floating_point():
        target = devices.checked_on_host(target)
        labelled = target != options.get("ignore_index", -100)
        if weight is None:
            return labelled.sum()
        weight = devices.checked_on_host(weight, fetch=True) if target.is_cpu else weight
        return (weight[torch.where(labelled, target, 0).long()].double() * labelled).sum()
    if reduction == "mean" and kind in _OVER_WEIGHTS and weight is not None:
        return devices.checked_on_host(weight).sum()
    return target.numel()


def _as_reduction(items: Any) -> Reduction:
    return Reduction(is_sum=True) if items is None else Reduction(float(items))


class LossCalls(TorchFunctionMode):
    """Context that records the `torch.nn.functional` losses computed inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[Tensor, Any]] = []  # each with its items
        self.labels: list[Tensor] = []  # the targets of the losses over labels
        self.label_counts: list[Any] = []  # the items of those that are means

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        repeat_on_host(func, args, kwargs or {}, result)
        if func in _FUNCTIONS:
            items = _items(func, args[1], kwargs or {})
            self.results.append((result, items))
            if func in _OVER_LABELS:
                self.labels.append(args[1])
                self.label_counts += [] if items is None else [items]
        elif self.results and args:
            self._follow(func, args, result)
        return result

    def _follow(self, func: Any, args: Any, result: Any) -> None:
        """Track a loss through a cast, or a mean through a scalar factor. A scaled sum could be a sum or a mean."""
        name = getattr(func, "__name__", "")
        for loss, items in self.results:
            if loss is args[0]:
                scales = name in _BY_A_NUMBER and isinstance(args[-1], int | float)
                if (func in _CASTS and result.ndim == 0) or (scales and items is not None):
                    self.results.append((result, items))
                elif result is loss and name.endswith("_"):  # changed in place
                    self.results = [entry for entry in self.results if entry[0] is not loss]
                return

    def reduction_of(self, value: Tensor, *, of_whole_batch: bool = False) -> Reduction:
        """Return how `value` was reduced. `of_whole_batch` says that each call covered all samples at once."""
        for loss, items in self.results:
            if loss is value:
                return _as_reduction(items)
        if of_whole_batch and self.label_counts:
            return Reduction(labels_within=sum(map(float, self.label_counts)))
        return Reduction()


def watch_losses(compute: Callable[[], Any], *, counts: bool) -> tuple[Any, LossCalls]:
    """Return the result of `compute`, and the losses computed within it. Without `counts`, nothing is watched."""
    calls = LossCalls()
    if not counts:
        return compute(), calls
    with calls:
        return compute(), calls
