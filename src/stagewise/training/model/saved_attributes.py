"""Puts a checkpoint's attributes into a model that does not train on: for evaluation, or as an ensemble's member."""

import logging

import torch
from torch import nn
from torchmetrics import Metric

from stagewise.checkpoints.stage_entry import SavedAttributes, StageEntry
from stagewise.errors import some_of
from stagewise.training.model.attributes import AttributeTracker

log = logging.getLogger(__name__)


def restore_attributes(model: nn.Module, entry: StageEntry, device: torch.device, within: str = "") -> None:
    """`within` is the model's path in the module that was saved."""
    metrics = {path for path, module in model.named_modules() if isinstance(module, Metric)}  # they start afresh
    for saved in (entry.start_attributes, entry.processes[0].attributes):
        chosen = {path: attributes for path, attributes in _within(saved, within).items() if path not in metrics}
        if chosen:
            AttributeTracker.of_model(model).restore(chosen, device, from_cpu=entry.conditions["device"] == "cpu")
    if entry.unsaved_attributes:
        names = some_of(entry.unsaved_attributes)
        log.warning("%s changed in training and could not be saved, so it is as built here.", names)


def _within(saved: SavedAttributes, submodule: str) -> SavedAttributes:
    """The attributes of a submodule and of its helpers, by their paths from there."""
    if not submodule:
        return saved
    return {
        path.removeprefix(submodule).removeprefix("."): attributes
        for path, attributes in saved.items()
        if path == submodule or path.startswith((f"{submodule}.", f"{submodule}/"))
    }
