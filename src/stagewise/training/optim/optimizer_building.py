"""Builds the shared module's optimizers: which parameters each one takes, and in which groups."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stagewise.config.instantiate import build
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.weights.loading.matching import matching_keys, unmatched

Named = Mapping[str, nn.Parameter]


def _matching(named: Named, patterns: Sequence[str], where: str) -> set[int]:
    for pattern in patterns:
        if problem := unmatched(list(named), pattern):
            raise StagewiseError(f"{where} {problem}")
    return {id(named[key]) for key in matching_keys(named, patterns)}


def build_optimizers(named: Named, trainable: list[nn.Parameter], scopes: Mapping[str, Any]) -> list[Optimizer]:
    """`named` holds the model's parameters under each of their names."""
    owners: dict[int, str] = {}
    names = {id(parameter): name for name, parameter in named.items()}
    for name, scope in scopes.items():
        for identity in _matching(named, scope["keys"] or (), f"optimizers.{name}.keys"):
            if owners.setdefault(identity, name) != name:
                raise StagewiseError(f"The optimizers {owners[identity]} and {name} both take {names[identity]}.")
    rest = next((name for name, scope in scopes.items() if scope["keys"] is None), None)
    if rest is None and (left := [names.get(id(p), "the loss's") for p in trainable if id(p) not in owners]):
        raise StagewiseError(f"No optimizer takes {some_of(left)}. Leave out one's keys, or list them under frozen.")
    optimizers = []
    for name, scope in scopes.items():
        own = [parameter for parameter in trainable if owners.get(id(parameter), rest) == name]
        # A frozen scope keeps its optimizer, so that the optimizers of one stage are those of the next.
        own = own or [p for p in dict.fromkeys(named.values()) if owners.get(id(p), rest) == name]
        if not own:
            raise StagewiseError(f"optimizers.{name} is left with no parameter. Remove it.")
        optimizers.append(_build(scope["optimizer"], own, named, f"optimizers.{name}." * bool(name)))
    return optimizers


def _build(spec: Mapping[str, Any], parameters: list[nn.Parameter], named: Named, prefix: str) -> Optimizer:
    groups, where = [], f"{prefix}optimizer.groups"
    for group in spec.get("groups", ()):  # the first that matches takes a parameter
        chosen = _matching(named, group["keys"], where)
        settings = {key: value for key, value in group.items() if key != "keys"}
        groups.append({"params": [parameter for parameter in parameters if id(parameter) in chosen], **settings})
        parameters = [parameter for parameter in parameters if id(parameter) not in chosen]
    filled = [group for group in [{"params": parameters}, *groups] if group["params"]]
    keys = {key for group in groups for key in group} - {"params", "name"}
    optimizer: Optimizer = build({k: v for k, v in spec.items() if k != "groups"}, filled if groups else parameters)
    for key in sorted(keys - optimizer.defaults.keys()):
        hint = did_you_mean(key, optimizer.defaults)
        raise StagewiseError(f'{where} sets "{key}", which {type(optimizer).__name__} does not use.{hint}')
    return optimizer


class JointOptimizer(Optimizer):
    """Steps several optimizers on one loss, so that Lightning still accumulates, clips and scales."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self.defaults = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return loss
