"""Applies `average`, `init` and `zero` at a stage's start."""

import dataclasses
import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stagewise.checkpoints.storage import load_entry
from stagewise.config.schema.settings import Init, Zero
from stagewise.errors import ConfigError, StagewiseError, errors_about, some_of
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.tensor_files.reading import read_tensor
from stagewise.training.model.adapters import adapter_config, add_adapter_to_fill
from stagewise.training.model.ensemble import Ensemble
from stagewise.training.model.saved_attributes import restore_attributes
from stagewise.weights.formats.detection import open_checkpoint
from stagewise.weights.formats.weight_entries import weights_in
from stagewise.weights.loading.adapter_folders import differing_settings, saved_config
from stagewise.weights.loading.adapter_layers import adapter_layers, keep_adapter_neutral
from stagewise.weights.loading.float_types import has_32_bit_weights, widen
from stagewise.weights.loading.loader import load_source
from stagewise.weights.loading.matching import matching_keys, unmatched
from stagewise.weights.loading.weight_averaging import load_average
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class InitReport:
    """The contents of init.json."""

    loads: list[dict[str, Any]]  # each source's LoadReport, with the commit or checksum that it is pinned to
    zeroed: list[str]

    def save(self, path: Path) -> None:
        atomic.write_text(path, json.dumps(dataclasses.asdict(self), indent=2, ensure_ascii=False) + "\n")


def initialize_weights(
    store: Store, stage: Stage, model: nn.Module, inherited: Collection[str] = (), *, foreign: bool = False
) -> InitReport | None:
    """Apply `average`, `init` and `zero`, in this order. Return None if there is no source and no `zero`.

    `inherited` holds the keys that the previous stage has filled. `foreign` says that `continue` names an external
    checkpoint, which is loaded as the first source.
    """
    settings = stage.settings
    if settings.average:
        if has_32_bit_weights(settings.trainer.precision):
            widen(model)
        inherited = load_average(store, stage, model)
    sources = [(init, stage.where("init", index)) for index, init in enumerate(settings.init)]
    if foreign:
        sources.insert(0, (Init.model_validate(settings.continues), stage.where("continue")))
    loads = [_load(store, stage, model, init, where) for init, where in sources]
    loaded = {*inherited, *(key for load in loads for key in load["loaded"])}
    keep_adapter_neutral(model, loaded)
    return InitReport(loads, _zero(stage, model, loaded)) if sources or settings.zero else None


def _load(store: Store, stage: Stage, model: nn.Module, init: Init, where: str) -> dict[str, Any]:
    checkpoint = open_input(store, stage, init.source)
    with errors_about(where):
        saved_adapter = saved_config(checkpoint, init)
    if saved_adapter and stage.settings.adapter and not differing_settings(saved_adapter, adapter_config(stage)):
        add_adapter_to_fill(model, stage, where)  # the stage continues to train it
    elif saved_adapter and not adapter_layers(model) and has_32_bit_weights(stage.settings.trainer.precision):
        widen(model)  # or merging would round it away
    report = load_source(model, checkpoint, init, where, piecewise=stage.settings.is_sharded)
    if isinstance(model, Ensemble) and init.source in stage.sources and init.into:  # a member also has attributes
        entry = load_entry(checkpoint.path)
        member = model.get_submodule(init.into)
        restore_attributes(member, entry, torch.device("cpu"), within=entry.model_prefix.rstrip("."))
    for line in report.lines():
        log.info("%s", line)
    pin = store.source(stage.files[init.source].identity).pin() if init.source in stage.files else {}
    return dataclasses.asdict(report) | {key: pin[key] for key in ("commit", "sha256") if key in pin}


def _zero(stage: Stage, model: nn.Module, loaded: Collection[str]) -> list[str]:
    """Apply `zero`, and return the keys of the tensors that were cleared, wholly or in part."""
    zeroed: list[str] = []
    for index, zero in enumerate(stage.settings.zero):
        for key, parts in parts_to_zero(model, zero, loaded, stage.where("zero", index)).items():
            zeroed.append(key)
            for part in parts:
                part.zero_()
    if stage.settings.zero:
        log.info("Set to zero: %s.", some_of(zeroed, 4) or "nothing, as all of it was loaded")
    return zeroed


def reinitialize_lost_weights(store: Store, stage: Stage, model: nn.Module, lost: Collection[str]) -> None:
    """Load the weights that the stage's checkpoint lacks from where the stage got them: its parent, or `init`."""
    if not lost:
        return
    settings = stage.settings
    before = stage.parent if settings.handoff != "none" else None
    parent = store.folder(before).final_checkpoint() if before else None
    can_open_sources = all(init.source in stage.files or init.source in stage.sources for init in settings.init)
    if not can_open_sources or (before and parent is None):
        raise StagewiseError(
            f"The checkpoint of {stage.name} leaves out {some_of(lost, 4)}. `init` or the stage before may have set "
            "them, and that source is not available. Use the stage through its config, with its sources and earlier "
            f"stages in place, or train it again with --forcerun train_{stage.name}."
        )
    if parent:
        saved = weights_in(open_checkpoint(parent), "state_dict").tensors
        names = saved.keys() & set(lost)
        model.load_state_dict({name: read_tensor(saved[name]) for name in names}, strict=False)
    if settings.init:
        initialize_weights(store, stage, model)


def parts_to_zero(model: nn.Module, zero: Zero, loaded: Collection[str], where: str) -> dict[str, list[torch.Tensor]]:
    """Return the views to clear, for each key."""
    state = {key: value for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    for pattern in zero.keys:
        if problem := unmatched(list(state), pattern):
            raise ConfigError(f"{where} has a pattern that {problem}")
    parts = {}
    for key in matching_keys(state, zero.keys):
        tensor = state[key]
        if zero.if_not_loaded and key in loaded:
            continue
        if zero.chunks is None:
            parts[key] = [tensor]
        elif not -tensor.ndim <= zero.dim < tensor.ndim or tensor.shape[zero.dim] % zero.chunks:
            raise ConfigError(
                f"{where} cannot cut {key}, of shape {list(tensor.shape)}, into {zero.chunks} equal chunks "
                f"along dimension {zero.dim}."
            )
        else:
            parts[key] = [tensor.chunk(zero.chunks, zero.dim)[index] for index in zero.at]
    return parts
