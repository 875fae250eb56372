"""The shared module's losses: which output is compared with which target, and with what weights."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.config.instantiate import build_callable, takes
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.training.losses.mixup import Blend, reordered
from stagewise.training.losses.reductions import (
    Reduction,
    Term,
    counted_term,
    reduction_from_target,
    watch_losses,
)


def pick(whole: Any, part: str | int | None, what: str) -> Any:
    """Return a key, field or index of the model's output or of the target. `what` names which, for the error."""
    if part is None:
        return whole
    if not isinstance(whole, Tensor):  # indexing a tensor would select samples
        with suppress(KeyError, IndexError, AttributeError, TypeError):
            return whole[part] if isinstance(whole, Mapping) or isinstance(part, int) else getattr(whole, part)
    names = list(whole) if isinstance(whole, Mapping) else list(getattr(whole, "__dict__", ()))
    hint = did_you_mean(part, names) or (f" It has: {some_of(names)}." if names else "")
    raise StagewiseError(f'The {what} is {describe(whole)} with no "{part}".{hint}')


def describe(value: Any) -> str:
    """A value's type and size, for an error."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple | Mapping):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__}"


def loss_term(function: Any, output: Any, target: Any, weights: Tensor | None, *, counts: bool) -> Term:
    """Compute a loss as one number. `counts` asks for its reduction, which only a divided batch needs."""
    if isinstance(target, Blend):
        first = loss_term(function, output, target.target, weights, counts=counts)
        second = loss_term(function, output, *reordered((target.target, weights), target.order), counts=False)
        return Term(target.share * first.value + (1 - target.share) * second.value, first.reduction)
    known = known_reduction(function, target, weights) if counts else Reduction()
    if weights is not None:
        return Term(_weighted_mean(function, output, target, weights), known or Reduction())
    loss, calls = watch_losses(lambda: function(output, target), counts=known is None)
    if isinstance(loss, tuple) and len(loss) == 2:
        return counted_term(*loss)
    reduction = known or calls.reduction_of(loss)
    if counts and reduction == Reduction() and loss.ndim > 1 and loss.shape == getattr(target, "shape", None):
        reduction = Reduction(loss.numel())
    return Term(loss.mean() if loss.ndim else loss, reduction)


def known_reduction(function: Any, target: Any, weights: Tensor | None) -> Reduction | None:
    """Return the loss's reduction, if it is known without the model's output."""
    if isinstance(target, Blend):
        target = target.target
    if weights is None:
        return reduction_from_target(function, target)
    return Reduction(target.numel()) if isinstance(target, Tensor) else Reduction()


def _weighted_mean(function: Any, output: Any, target: Any, weights: Tensor) -> Tensor:
    """The mean of weight times loss, which is not divided by the sum of the weights."""
    if hasattr(function, "reduction"):
        function = copy.copy(function)
        function.reduction = "none"
    options = {"reduction": "none"} if takes(function, "reduction") else {}
    loss = function(output, target, **options)
    if not isinstance(loss, Tensor) or not loss.ndim or loss.shape[0] != len(weights) or weights.ndim > loss.ndim:
        raise StagewiseError(
            f"The batch has weights of shape {list(weights.shape)}, but the loss is {describe(loss)}. "
            "It must have a `reduction`, or return a value for each sample."
        )
    trailing = [1] * (loss.ndim - weights.ndim)
    return torch.mean(loss * weights.to(loss.dtype).reshape(*weights.shape, *trailing))


class Losses(nn.Module):
    """Computes the terms of the `losses` section, in the order of their names."""

    def __init__(self, terms: Mapping[str, dict[str, Any]]) -> None:
        super().__init__()
        self.terms = dict(sorted(terms.items()))
        self.weights = {name: term["weight"] for name, term in self.terms.items()}  # a ramp changes these
        self.functions = [build_callable(term["loss"]) for term in self.terms.values()]
        self.modules_ = nn.ModuleList(function for function in self.functions if isinstance(function, nn.Module))

    def forward(self, output: Any, target: Any, weights: Tensor | None, *, counts: bool) -> dict[str, Term]:
        """Return each term, unweighted."""
        found = {}
        for (name, term), function in zip(self.terms.items(), self.functions, strict=True):
            outputs, shares = _each(name, pick(output, term["output"], "output"), term["each"])
            term_target = _pick_target(target, term["target"])
            parts = [loss_term(function, part, term_target, weights, counts=counts) for part in outputs]
            value = torch.stack([part.value * share for part, share in zip(parts, shares, strict=True)]).sum()
            found[f"loss_{name}"] = Term(value, parts[0].reduction)
        return found

    def with_total(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the terms' values, preceded by their weighted sum as `loss`."""
        weighted = [weight * values[f"loss_{name}"] for name, weight in self.weights.items()]
        return {"loss": torch.stack(weighted).sum(), **values}

    def known_reductions(self, target: Any, weights: Tensor | None) -> dict[str, Reduction | None]:
        return {
            f"loss_{name}": known_reduction(function, _pick_target(target, term["target"]), weights)
            for (name, term), function in zip(self.terms.items(), self.functions, strict=True)
        }

    def default_metric_inputs(self, output: Any, target: Any) -> tuple[Any, Any]:
        """Return the output and target of the most heavily weighted loss, which metrics get by default."""
        term = max(self.terms.values(), key=lambda term: term["weight"])
        term_output = pick(output, term["output"], "output")
        if term["each"]:
            term_output = term_output[-1]
        return term_output, pick(target, term["target"], "target")


def _pick_target(target: Any, part: str | int | None) -> Any:
    if isinstance(target, Blend):
        return Blend(pick(target.target, part, "target"), target.order, target.share)
    return pick(target, part, "target")


def _each(name: str, output: Any, each: bool | list[float]) -> tuple[Sequence[Any], Sequence[float]]:
    """Return the outputs that a term's loss is applied to, and the weight of each."""
    if each is False:
        return [output], [1]
    count = len(output) if isinstance(output, list | tuple) else 0
    if count and each is True:
        return output, [1 / count] * count
    if count and each is not True and len(each) == count:
        return output, each
    wanted = "a list" if each is True else f"a list of {len(each)}"
    raise StagewiseError(f"losses.{name}.each needs {wanted} of outputs, but there is {describe(output)}.")
