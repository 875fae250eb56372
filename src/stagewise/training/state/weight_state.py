"""Restores the weights from the stage's checkpoint or its parent's, and saves those that the module leaves out."""

import logging
from typing import Any

import torch

from stagewise.checkpoints.stage_entry import EMA_KEY
from stagewise.checkpoints.state_dicts import submodule_state
from stagewise.errors import StagewiseError, some_of
from stagewise.training.lightning.internals import call_on_load_checkpoint
from stagewise.training.model.building import model_prefix, user_model
from stagewise.training.model.initialization import reinitialize_lost_weights
from stagewise.training.model.pretrained_parts import pretrained_parts
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.optim.ema import Average
from stagewise.training.state import left_out
from stagewise.training.state.adapter_state import weights_to_inherit
from stagewise.training.state.parts import Fields, StateContext, StatePart
from stagewise.user_state.tracker import added_submodules
from stagewise.weights.loading.key_forms import own_names, prune_like
from stagewise.weights.loading.matching import load_state, mismatched_keys, untied_pair

log = logging.getLogger(__name__)


class WeightState(StatePart):
    """The module's state dict, which Lightning saves itself, and what is needed to use it."""

    left_out: left_out.LeftOutWeights  # from `restore_after_setup` on

    def __init__(self, context: StateContext) -> None:
        super().__init__(context)
        self.inherited: list[str] = []  # the keys that the stage before has filled

    def restore_after_setup(self) -> None:
        context, module, start_point = self.context, self.context.module, self.context.start_point
        self.left_out = left_out.LeftOutWeights(module)
        if start_point.kind not in ("resume", "full", "weights"):
            return
        checkpoint, saved = start_point.checkpoint, start_point.saved
        if start_point.is_resume:
            lost = left_out.lost_weights(module, checkpoint["state_dict"], saved)
            reinitialize_lost_weights(context.folder.store, context.stage, user_model(module), lost)
        if start_point.continues:
            call_on_load_checkpoint(context.trainer, checkpoint)
        left_out.refuse_other_build(user_model(module), saved)
        left_out.add_kept_values(checkpoint["state_dict"], saved)
        self.left_out.note_restored(saved)
        self._rename_parameters()
        if start_point.is_resume:
            self._load_own_weights()
        else:
            self._inherit_model_weights()
            self._inherit_loss_weights()

    def _rename_parameters(self) -> None:
        """Let the checkpoint's optimizers call each parameter as the module does, before it is compiled or pruned."""
        saved, own = self.context.start_point.saved, dict(self.context.module.named_parameters())
        for groups in (*saved.parameter_names, *(optimizer["names"] for optimizer in saved.optimizers)):
            for names in groups:
                renamed = own_names(names, own)
                names[:] = [renamed.get(name, name) for name in names]

    def _load_own_weights(self) -> None:
        module = self.context.module
        found = load_state(module, self.context.start_point.checkpoint["state_dict"])
        added_later = added_submodules(*self.context.start_point.saved.all_attributes)
        if keys := mismatched_keys(found, strict=module.strict_loading, added_later=added_later):
            raise StagewiseError(
                f"The model's code has changed since this stage's checkpoint was saved: {some_of(keys)}. "
                "Undo that change, or set a new `version` to train again."
            )

    def _inherit_model_weights(self) -> None:
        model, start_point = user_model(self.context.module), self.context.start_point
        weights = submodule_state(start_point.checkpoint["state_dict"], start_point.saved.model_prefix)
        weights = weights_to_inherit(model, weights, start_point.checkpoint)
        found = load_state(model, weights)
        if found.other_shape or (weights and not found.loaded):
            difference = some_of(found.other_shape) or "no weight has kept its name"
            raise StagewiseError(
                f"The model differs from that of the stage before: {difference}. handoff: full and handoff: weights "
                "need equal shapes. Write handoff: none, and take what still fits with "
                "init: [{from: stage:<name>, ignore: [<patterns>]}]."
            )
        if pair := untied_pair(weights, model.state_dict(keep_vars=True)):
            raise StagewiseError(
                f"The stage before has other values for {pair[0]} and {pair[1]}, which this model ties. To keep "
                f"the first, write handoff: none and init: [{{from: stage:<name>, ignore: [{pair[1]}]}}]."
            )
        self.inherited = found.loaded
        if found.missing:
            log.info("New in this stage, and so not loaded: %s", ", ".join(found.missing))
        added_later = added_submodules(*start_point.saved.all_attributes)
        if gone := [
            key for key in found.unexpected if not (start_point.saved.model_prefix + key).startswith(added_later)
        ]:
            log.warning("No longer in the model, and so not loaded: %s", ", ".join(gone))

    def _inherit_loss_weights(self) -> None:
        module, start_point = self.context.module, self.context.start_point
        loss = module.loss if isinstance(module, SharedModule) else None
        if isinstance(loss, torch.nn.Module) and not start_point.changes("loss", "losses"):
            loss.load_state_dict(submodule_state(start_point.checkpoint["state_dict"], "loss."))

    def restore_after_start(self) -> None:
        """Load the weights once more, unless this stage is meant to start from others."""
        start_point = self.context.start_point
        if not start_point.continues:
            return
        has_other_parts = start_point.changes("model", "loss", "losses") or start_point.changes_adapter
        if not self.context.initializes_weights:
            prune_like(self.context.module, start_point.checkpoint["state_dict"])
        starts_otherwise = has_other_parts or self.context.initializes_weights
        if start_point.is_resume or not starts_otherwise:
            # Lightning's weight averaging keeps the weights in training under a key of its own.
            weights = start_point.checkpoint.get("current_model_state", start_point.checkpoint["state_dict"])
            load_state(self.context.module, weights)

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        module = self.context.module
        pretrained = pretrained_parts(user_model(module))
        return {
            "model_prefix": model_prefix(module),
            "left_out": self.left_out.dump(checkpoint["state_dict"]),
            "hugging_face": dict(pretrained[""]["files"]) if "" in pretrained else {},
            "pretrained": pretrained,
        }


class MovingAverageState(StatePart):
    """The average of the weights, which has an entry of its own in the checkpoint."""

    def __init__(self, context: StateContext, average: Average | None) -> None:
        super().__init__(context)
        self.average = average

    def restore_after_start(self) -> None:
        start_point = self.context.start_point
        # Weights that `init`, `zero` or `adapter` has just set start a new average.
        goes_on = start_point.is_resume or (
            start_point.continues and not (self.context.initializes_weights or start_point.changes_adapter)
        )
        if self.average:
            self.average.start(start_point.checkpoint.get(EMA_KEY, {}) if goes_on else {})

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        if self.average is None:
            return {"exports_ema": False}
        checkpoint[EMA_KEY] = self.average.weights()
        return {"exports_ema": self.average.is_used}
