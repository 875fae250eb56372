"""Saves and restores the plain attributes of the module, which no state dict holds."""

from typing import Any

import torch

from stagewise.checkpoints.stage_entry import SavedAttributes
from stagewise.nested import tree_leaves
from stagewise.training.model.attributes import AttributeTracker, is_mode, is_requires_grad
from stagewise.training.state.parts import Fields, StateContext, StatePart


class StartAttributeState(StatePart):
    """The attributes that the hooks at the start of a fit have set. Evaluation needs them, and calls no such hook."""

    def __init__(self, context: StateContext) -> None:
        super().__init__(context)
        self.tracker: AttributeTracker | None = None  # only until those hooks have run
        self.set_at_start: SavedAttributes = {}

    def restore_after_setup(self) -> None:
        self.take_model_as_built()

    def take_model_as_built(self) -> None:
        """Nothing that has happened so far counts as a hook's doing."""
        self.tracker = AttributeTracker.of_model(self.context.module)

    def note_start(self) -> None:
        """A tensor that a start hook computes, such as a copy of the first weights, keeps its first value."""
        assert self.tracker is not None
        start_point = self.context.start_point
        # Under other conditions, such as on another device, it may rightly differ.
        if start_point.is_resume and not self.context.changed_conditions():
            tensors = {
                path: {name: entry for name, entry in entries.items() if _holds_tensor(entry["value"])}
                for path, entries in start_point.saved.start_attributes.items()
            }
            self.tracker.restore(tensors, self.context.module.device)
        self.set_at_start = self.tracker.changes(warns=False)
        self.tracker = None

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {"start_attributes": self.set_at_start}


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


class TrainedAttributeState(StatePart):
    """The attributes that have changed since the first step."""

    tracker: AttributeTracker  # from `note_start` on

    def note_start(self) -> None:
        self.tracker = AttributeTracker.of_model(self.context.module)

    def restore_after_start(self) -> None:
        start_point = self.context.start_point
        if not start_point.continues:
            return
        set_by_config = []  # the kinds of attribute that this stage's settings decide anew
        if start_point.changes("trainable", "frozen", "adapter"):
            set_by_config.append(is_requires_grad)
        if start_point.changes("modes"):
            set_by_config.append(is_mode)
        attributes = {
            path: {name: entry for name, entry in entries.items() if not any(kind(name) for kind in set_by_config)}
            for path, entries in self.context.saved_for_process.attributes.items()
        }
        has_other_parts = start_point.changes("model", "adapter", "loss", "losses", "batch_transforms")
        from_cpu = start_point.saved.conditions["device"] == "cpu"
        self.tracker.restore(attributes, self.context.module.device, other_model=has_other_parts, from_cpu=from_cpu)

    def save_for_process(self) -> Fields:
        return {"attributes": self.tracker.changes()}

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {"unsaved_attributes": self.tracker.unsaved}
