"""The shared module's losses: which output meets which target, with what weights."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.config.objects import build_callable, takes
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.training.mixup import Blend, reordered


def pick(holder: Any, part: str | int | None, what: str) -> Any:
    """A key, field or position of the model's output or of the target."""
    if part is None:
        return holder
    names = list(holder) if isinstance(holder, Mapping) else list(getattr(holder, "__dict__", ()))
    try:
        if isinstance(holder, Tensor):
            raise TypeError
        return holder[part] if isinstance(holder, Mapping) or isinstance(part, int) else getattr(holder, part)
    except (KeyError, IndexError, AttributeError, TypeError):
        hint = did_you_mean(part, names) or (f" It has: {some_of(names)}." if names else "")
        raise StagewiseError(f'The {what} is {described(holder)} with no "{part}".{hint}') from None


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple | Mapping) else "")


def mean_loss(function: Any, output: Any, target: Any, weights: Tensor | None) -> Tensor:
    """With weights, the mean of weight times loss. Dividing by their sum would depend on the micro-batches."""
    if isinstance(target, Blend):
        own = mean_loss(function, output, target.target, weights)
        other = mean_loss(function, output, *reordered((target.target, weights), target.order))
        return target.share * own + (1 - target.share) * other
    if weights is None:
        loss: Tensor = function(output, target)
        return loss.mean() if loss.ndim else loss
    if hasattr(function, "reduction"):
        function = copy.copy(function)
        function.reduction = "none"
    loss = function(output, target, **({"reduction": "none"} if takes(function, "reduction") else {}))
    if not loss.ndim or loss.shape[0] != len(weights) or weights.ndim > loss.ndim:
        raise StagewiseError(
            f"The batch has weights of shape {list(weights.shape)}, but the loss is {described(loss)}. "
            "It must have a `reduction`, or return a value for each sample."
        )
    return torch.mean(loss * weights.to(loss.dtype).reshape(*weights.shape, *[1] * (loss.ndim - weights.ndim)))


class Losses(nn.Module):
    """The `losses` section, in the order of its names."""

    def __init__(self, terms: Mapping[str, dict[str, Any]]) -> None:
        super().__init__()
        self.terms = dict(sorted(terms.items()))
        self.functions = [build_callable(term["loss"]) for term in self.terms.values()]
        self.modules_ = nn.ModuleList(function for function in self.functions if isinstance(function, nn.Module))

    def forward(self, output: Any, target: Any, weights: Tensor | None) -> dict[str, Tensor]:
        """The weighted sum as `loss`, and each term before its weight."""
        values, total = {}, []
        for (name, term), function in zip(self.terms.items(), self.functions, strict=True):
            own_output, own_target = pick(output, term["output"], "output"), _pick_target(target, term["target"])
            outputs, shares = _each(name, own_output, term["each"])
            parts = [
                mean_loss(function, part, own_target, weights) * share
                for part, share in zip(outputs, shares, strict=True)
            ]
            values[f"loss_{name}"] = value = torch.stack(parts).sum()
            total.append(term["weight"] * value)
        return {"loss": torch.stack(total).sum(), **values}

    def measured(self, output: Any, target: Any) -> tuple[Any, Any]:
        """What a metric gets unless it says otherwise: what the loss with the most weight does."""
        term = max(self.terms.values(), key=lambda term: term["weight"])
        own = pick(output, term["output"], "output")
        return own[-1] if term["each"] else own, pick(target, term["target"], "target")


def _pick_target(target: Any, part: str | int | None) -> Any:
    if isinstance(target, Blend):
        return Blend(pick(target.target, part, "target"), target.order, target.share)
    return pick(target, part, "target")


def _each(name: str, output: Any, each: bool | list[float]) -> tuple[Sequence[Any], Sequence[float]]:
    if each is False:
        return [output], [1]
    if not isinstance(output, list | tuple) or not output or (each is not True and len(each) != len(output)):
        wanted = "a list" if each is True else f"a list of {len(each)}"
        raise StagewiseError(f"losses.{name}.each needs {wanted} of outputs, but there is {described(output)}.")
    return output, [1 / len(output)] * len(output) if each is True else each
