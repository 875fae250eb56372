"""Applies `average`: a model starts from the weighted mean of other stages' weights."""

import logging
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from stagewise.checkpoints.codec import decode
from stagewise.config.names import STAGE_SOURCE
from stagewise.errors import ConfigError, errors_about, some_of
from stagewise.plan.stages import Stage
from stagewise.store.folders import Store
from stagewise.tensor_files.reading import read_all, read_tensor
from stagewise.weights.formats import extra_state
from stagewise.weights.formats.weight_entries import Weights, raw_entry, weights_in
from stagewise.weights.loading.adapter_folders import refuse_unmerged_adapter
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)

_REMEDY = "Average stages of one architecture; to take parts of other models, use init."


@dataclass(frozen=True)
class _Member:
    name: str
    fraction: float  # the members' fractions add up to 1
    weights: Weights  # as the stage exports them

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tensor.shape for key, tensor in self.weights.tensors.items() if not extra_state.is_within(key)}


def load_average(store: Store, stage: Stage, model: nn.Module) -> list[str]:
    """Load the weighted mean into the model, and return the keys that were filled."""
    for name in stage.settings.average:
        with errors_about(stage.where("average", name)):
            refuse_unmerged_adapter(model, open_input(store, stage, STAGE_SOURCE + name))
    members = _members(store, stage)
    first = members[0]
    first_shapes = first.shapes()
    for other in members[1:]:
        if difference := _difference(other.name, other.shapes(), first.name, first_shapes):
            raise ConfigError(
                f"{stage.where('average', other.name)} does not match {first.name}: {difference}. {_REMEDY}"
            )
    state = model.state_dict(keep_vars=True)
    shapes = {
        key: first_shapes.get(key, ()) if is_lazy(tensor) else tuple(tensor.shape)
        for key, tensor in state.items()
        if torch.is_tensor(tensor) and not extra_state.is_within(key)
    }
    # Weights that the module omits from its checkpoints keep their initial values.
    left_out = raw_entry(open_input(store, stage, STAGE_SOURCE + first.name)).get("left_out") or {}
    shapes = {key: shape for key, shape in shapes.items() if key not in left_out.get("as_built", ())}
    if difference := _difference("this model", shapes, first.name, first_shapes):
        raise ConfigError(f"{stage.where('average')} does not fit the stage's own model: {difference}. {_REMEDY}")

    values: dict[str, torch.Tensor] = {}
    for key in shapes:
        values[key] = _mean(key, members, stage).to(state[key].dtype)
        if stage.settings.is_sharded and not is_lazy(state[key]):  # avoids a second copy of the weights
            values[key] = state[key].detach().copy_(values[key])
    heaviest = max(members, key=lambda member: member.fraction)
    if heaviest.weights.extra_states:
        log.warning(
            "Extra state cannot be averaged, so it is taken from %s: %s.",
            heaviest.name,
            some_of(heaviest.weights.extra_states),
        )
    model.load_state_dict({**values, **decode(read_all(heaviest.weights.extra_states))}, strict=False)
    listed = ", ".join(f"{one.name} ({one.fraction:.3g})" for one in members)
    log.info("Averaged %d tensors of %s.", len(values), listed)
    return list(values)


def _members(store: Store, stage: Stage) -> list[_Member]:
    """Return the members sorted by fingerprint, so that rounding depends on neither names nor key order."""
    shares = stage.settings.average
    total = math.fsum(shares.values())
    names = sorted(shares, key=lambda name: (stage.sources[STAGE_SOURCE + name], shares[name]))
    return [
        _Member(name, shares[name] / total, weights_in(open_input(store, stage, STAGE_SOURCE + name))) for name in names
    ]


def _difference(name: str, shapes: dict[str, tuple[int, ...]], other: str, others: dict[str, tuple[int, ...]]) -> str:
    """Describe how two sets of keys and shapes differ, or return "" if they agree."""
    if only_here := [key for key in shapes if key not in others]:
        return f"only {name} has {some_of(only_here, 4)}"
    if only_there := [key for key in others if key not in shapes]:
        return f"only {other} has {some_of(only_there, 4)}"
    for key, shape in shapes.items():
        if shape != others[key]:
            return f"{key} is {list(shape)} in {name} and {list(others[key])} in {other}"
    return ""


def _mean(key: str, members: list[_Member], stage: Stage) -> torch.Tensor:
    """Return the mean, summed in 64 bits. If all members are equal, as for a frozen weight, return that exact value."""
    first, *others = [read_tensor(member.weights.tensors[key]) for member in members]
    if all(other.dtype == first.dtype and torch.equal(first, other) for other in others):
        return first
    is_counter = key.endswith("num_batches_tracked")
    if not (first.is_floating_point() or first.is_complex() or is_counter):
        raise ConfigError(
            f"{stage.where('average')} cannot average {key}: it holds integers that differ between the stages. "
            "Make them equal, or make it a non-persistent buffer."
        )
    wide = torch.complex128 if first.is_complex() else torch.float64
    mean = torch.zeros(first.shape, dtype=wide)
    for member, tensor in zip(members, (first, *others), strict=True):
        mean += member.fraction * tensor.to(wide)
    return mean.round() if is_counter else mean
