"""Saves and restores the plain attributes of the module, which no state dict holds."""

from typing import Any

import torch

from stagewise.checkpoints.stage_entry import SavedAttributes
from stagewise.nested import tree_leaves
from stagewise.training.lightning.internals import callback_path, stateless_callbacks
from stagewise.training.state.callback_state import CallbackState
from stagewise.training.state.parts import Fields, StateContext, StatePart
from stagewise.user_state.owners import CALLBACK, OPTIMIZER
from stagewise.user_state.plain_values import WITH_STATE_DICT, holds_module
from stagewise.user_state.tracker import AttributeTracker, is_mode, is_requires_grad
from stagewise.user_state.user_code import is_users


def _tracker(context: StateContext) -> AttributeTracker:
    trainer = context.trainer

    def is_trainers(value: Any) -> bool:
        if not isinstance(value, WITH_STATE_DICT):
            return False
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        own = (*trainer.optimizers, *schedulers, getattr(trainer.precision_plugin, "scaler", None))
        inner = getattr(value, "optimizer", value) if isinstance(value, torch.optim.Optimizer) else value
        return any(one is value or one is inner for one in own)

    optimizers = {f"{OPTIMIZER}{at}": one for at, one in enumerate(trainer.optimizers) if is_users(type(one))}
    return AttributeTracker.of_model(context.module, {**stateless_callbacks(trainer), **optimizers}, is_trainers)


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
        self.tracker = _tracker(self.context)

    def note_start(self) -> None:
        """A tensor or a module that a start hook makes, such as a copy of the first weights, keeps its first value."""
        assert self.tracker is not None
        start_point = self.context.start_point
        if start_point.is_resume:
            # A tensor may rightly differ where the batch is divided otherwise, or on another device.
            is_alike = self.context.changed_conditions().keys().isdisjoint({"device", "processes", "micro_batch_size"})
            lasting = {
                path: {
                    name: entry
                    for name, entry in entries.items()
                    if holds_module(entry["value"]) or (is_alike and _holds_tensor(entry["value"]))
                }
                for path, entries in start_point.saved.start_attributes.items()
            }
            self.tracker.restore(
                lasting, self.context.module.device, from_cpu=start_point.saved.conditions["device"] == "cpu"
            )
        self.set_at_start = self.tracker.changes()
        self.tracker = None

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {"start_attributes": self.set_at_start}


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


class TrainedAttributeState(StatePart):
    """The attributes that have changed since the first step."""

    tracker: AttributeTracker  # from `note_start` on

    def __init__(self, context: StateContext, callbacks: CallbackState) -> None:
        super().__init__(context)
        self.callbacks = callbacks
        self.iterators: dict[str, str] = {}  # their positions at the save that is under way
        self.moved_iterators: list[str] = []  # after a resume, those that stand elsewhere than at the checkpoint

    def note_start(self) -> None:
        self.tracker = _tracker(self.context)

    def restore_after_start(self) -> None:
        start_point = self.context.start_point
        if not start_point.continues:
            return
        set_by_config = []  # the kinds of attribute that this stage's settings decide anew
        if start_point.changes("trainable", "frozen", "adapter"):
            set_by_config.append(is_requires_grad)
        if start_point.changes("modes"):
            set_by_config.append(is_mode)
        going_on = tuple(callback_path(key) for key in start_point.saved.callbacks if self.callbacks.goes_on(key))
        attributes = {
            path: {name: entry for name, entry in entries.items() if not any(kind(name) for kind in set_by_config)}
            for path, entries in self.context.saved_for_process.attributes.items()
            if not path.startswith(CALLBACK) or path.startswith(going_on) or start_point.is_resume
        }
        has_other_parts = start_point.changes("model", "adapter", "loss", "losses", "batch_transforms")
        if has_other_parts or start_point.changes("optimizer", "optimizers", "trainable", "frozen"):
            attributes = {path: entries for path, entries in attributes.items() if not path.startswith(OPTIMIZER)}
        from_cpu = start_point.saved.conditions["device"] == "cpu"
        self.tracker.restore(attributes, self.context.module.device, other_model=has_other_parts, from_cpu=from_cpu)
        if start_point.is_resume and (saved := self.context.saved_for_process.iterators):
            now = self.tracker.iterators()
            self.moved_iterators = [name for name, position in saved.items() if now.get(name) != position]

    def save_for_process(self) -> Fields:
        self.iterators = self.tracker.iterators()
        return {"attributes": self.tracker.changes(), "iterators": self.iterators}

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {"unsaved_attributes": [*self.tracker.unsaved, *self.iterators]}
