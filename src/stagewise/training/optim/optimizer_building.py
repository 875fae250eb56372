"""Builds the shared module's optimizers: which parameters each one takes, and in which groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stagewise.config.instantiate import build
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.weights.loading.matching import matching_keys, unmatched

Named = Mapping[str, nn.Parameter]


def _matching(named: Named, patterns: Sequence[str], where: str) -> set[int]:
    """Return the ids of the parameters that match the patterns. Each pattern must match at least one."""
    for pattern in patterns:
        if problem := unmatched(list(named), pattern):
            raise StagewiseError(f"{where} {problem}")
    return {id(named[key]) for key in matching_keys(named, patterns)}


def build_optimizers(named: Named, trainable: list[nn.Parameter], specs: Mapping[str, Any]) -> list[Optimizer]:
    """Build an optimizer for each of `specs`. `named` holds the model's parameters under each of their names."""
    names = {id(parameter): name for name, parameter in named.items()}
    owners: dict[int, str] = {}  # by the id of a parameter, the optimizer whose keys name it
    for name, spec in specs.items():
        for identity in _matching(named, spec["keys"] or (), f"optimizers.{name}.keys"):
            if owners.setdefault(identity, name) != name:
                raise StagewiseError(f"The optimizers {owners[identity]} and {name} both take {names[identity]}.")
    takes_rest = next((name for name, spec in specs.items() if spec["keys"] is None), None)
    rest = [names.get(id(parameter), "the loss's") for parameter in trainable if id(parameter) not in owners]
    if rest and takes_rest is None:
        raise StagewiseError(f"No optimizer takes {some_of(rest)}. Omit `keys` for one, or list them under frozen.")

    def owned_by(name: str, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [parameter for parameter in parameters if owners.get(id(parameter), takes_rest) == name]

    optimizers = []
    for name, spec in specs.items():
        # An optimizer whose parameters are all frozen still gets them, so that every stage has the same optimizers.
        parameters = owned_by(name, trainable) or owned_by(name, dict.fromkeys(named.values()))
        if not parameters:
            raise StagewiseError(f"optimizers.{name} is left with no parameter. Remove it.")
        where = f"optimizers.{name}.optimizer.groups" if name else "optimizer.groups"
        optimizers.append(_build(spec["optimizer"], parameters, named, where))
    return optimizers


def _build(spec: Mapping[str, Any], parameters: list[nn.Parameter], named: Named, where: str) -> Optimizer:
    """Build one optimizer. A parameter joins the first of `groups` that matches; the rest form a leading group."""
    groups, rest = [], parameters
    for group in spec.get("groups", ()):
        chosen = _matching(named, group["keys"], where)
        settings = {key: value for key, value in group.items() if key != "keys"}
        groups.append({"params": [parameter for parameter in rest if id(parameter) in chosen], **settings})
        rest = [parameter for parameter in rest if id(parameter) not in chosen]
    filled = [group for group in [{"params": rest}, *groups] if group["params"]]
    arguments = {key: value for key, value in spec.items() if key != "groups"}
    optimizer: Optimizer = build(arguments, filled if groups else parameters)
    unused = {key for group in groups for key in group} - {"params", "name"} - optimizer.defaults.keys()
    if unused:
        key = min(unused)
        hint = did_you_mean(key, optimizer.defaults)
        raise StagewiseError(f'{where} sets "{key}", which {type(optimizer).__name__} does not use.{hint}')
    return optimizer


def group_numbers(optimizer: Optimizer, written: Sequence[Mapping[str, Any]], named: Named) -> list[int | None]:
    """For each of the optimizer's groups, its place in the config's `groups`; None for the one that takes the rest."""
    matched = [_matching(named, group["keys"], "groups") for group in written]
    firsts = [id(group["params"][0]) for group in optimizer.param_groups]
    return [next((number for number, chosen in enumerate(matched) if first in chosen), None) for first in firsts]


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
