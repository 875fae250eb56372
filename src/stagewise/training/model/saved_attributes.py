"""Puts a checkpoint's attributes into a model that does not train on: for evaluation, or as an ensemble's member."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from stagewise.errors import some_of
from stagewise.training.model.attributes import AttributeTracker, SavedAttributes

log = logging.getLogger(__name__)


def restore_attributes(model: nn.Module, section: Mapping[str, Any], device: torch.device, within: str = "") -> None:
    """`section` is Stagewise's entry of the checkpoint, and `within` the model's path in the module that was saved."""
    metrics = {path for path, module in model.named_modules() if isinstance(module, Metric)}  # they start afresh
    for saved in (section.get("start_attributes", {}), section["processes"][0]["attributes"]):
        own: SavedAttributes = {
            path.removeprefix(within).removeprefix("."): entries
            for path, entries in saved.items()
            if not within or path == within or path.startswith((f"{within}.", f"{within}/"))
        }
        if own := {path: entries for path, entries in own.items() if path not in metrics}:
            AttributeTracker.of_model(model).restore(own, device)
    if unsaved := section.get("unsaved_attributes"):
        log.warning("%s changed in training and could not be saved, so it is as built here.", some_of(unsaved))
