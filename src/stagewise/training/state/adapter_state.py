"""Carries an adapter on from a checkpoint, and completes the result of a stage that has one."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from stagewise.checkpoints.stage_entry import ENTRY_KEY, MERGED_KEY, has_unmerged_adapter
from stagewise.checkpoints.state_dicts import result_weights, submodule_state
from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.training.model import adapters
from stagewise.training.model.building import user_model
from stagewise.training.state.parts import StatePart
from stagewise.weights.loading.adapter_layers import has_adapter, has_adapter_layers, plain_keys
from stagewise.weights.loading.matching import untied_pair

log = logging.getLogger(__name__)


class AdapterState(StatePart):
    """An adapter that goes on gets its layers before the weights are restored. A fresh one comes after them."""

    def restore_after_setup(self) -> None:
        model, start_point = user_model(self.context.module), self.context.start_point
        adapters.refuse_second_adapter(model, self.context.stage)
        if start_point.entry and not start_point.changes_adapter:
            adapters.add_adapter(self.context.module, self.context.stage, start_point.checkpoint["state_dict"])


def weights_to_inherit(model: nn.Module, weights: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> Any:
    """The weights of the stage before, under this model's keys. An adapter that does not go on is merged."""
    merged = checkpoint.get(MERGED_KEY)
    is_unmerged = has_unmerged_adapter(checkpoint) or (merged is None and has_adapter_layers(weights))
    if not (has_adapter(model) or merged or is_unmerged):
        return weights
    keys = plain_keys(model)
    adapter_keys = model.state_dict().keys() - keys.values()
    if not adapter_keys.isdisjoint(weights):
        return weights
    if is_unmerged and checkpoint[ENTRY_KEY].get("adapters"):
        raise StagewiseError(
            "The stage before has an adapter that cannot be merged into the model's weights, so this stage would lose "
            "what that one has trained. Keep the same adapter; or, to do without it, name an earlier `parent`."
        )
    if is_unmerged:
        raise StagewiseError(
            "The checkpoint has an adapter that this model lacks, and no merged weights: it is no stage's result, or "
            "one of an earlier release. Keep that adapter for a stage of no steps, and go on from that one."
        )
    return {keys.get(key, key): value for key, value in (merged or weights).items()}


def with_merged_adapters(checkpoint: dict[str, Any], model: nn.Module, stage: Stage) -> dict[str, Any]:
    """The checkpoint as a stage's result, with all that is needed to use its adapters without the model's code."""
    entry = dict(checkpoint[ENTRY_KEY])
    weights = submodule_state(result_weights(checkpoint), entry["model_prefix"])
    adapters.take_adapter_weights(model, weights)
    entry["adapters"] = adapters.saved_adapters(model, weights, stage)
    try:
        merged = adapters.merged_weights(model, weights)
    except (RuntimeError, ValueError) as error:
        log.warning("The stage gets no merged weights, as its adapter cannot be merged into the model's: %s", error)
        return {**checkpoint, ENTRY_KEY: entry}
    state = model.state_dict(keep_vars=True)
    if pair := untied_pair(merged, {plain: state[key] for plain, key in plain_keys(model).items()}):
        for path, part in entry["pretrained"].items():
            if all(key.startswith(path) for key in pair):  # or `from_pretrained` would tie them again
                config = {**json.loads(part["files"]["config.json"]), "tie_word_embeddings": False}
                part["files"]["config.json"] = json.dumps(config, indent=2)
    return {**checkpoint, ENTRY_KEY: entry, MERGED_KEY: merged}
