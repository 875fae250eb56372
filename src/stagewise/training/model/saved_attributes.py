"""Restores a checkpoint's attributes into a model that is not trained further: for evaluation, or in an ensemble."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from stagewise.checkpoints.stage_entry import SavedAttributes, StageEntry
from stagewise.user_state.owners import is_shared
from stagewise.user_state.tracker import AttributeTracker


def restore_attributes(
    model: nn.Module,
    entry: StageEntry,
    device: torch.device,
    within: str = "",
    *,
    callbacks: Mapping[str, Any] | None = None,
    with_globals: bool = True,
) -> None:
    """`within` is the model's path in the module that was saved. `with_globals` covers class attributes too."""
    metrics = {path for path, module in model.named_modules() if isinstance(module, Metric)}  # they start afresh
    for saved in entry.all_attributes:
        chosen = {path: attributes for path, attributes in _within(saved, within).items() if path not in metrics}
        chosen.update({path: attributes for path, attributes in saved.items() if is_shared(path) and with_globals})
        if chosen:
            tracker = AttributeTracker.of_model(model, callbacks)
            tracker.restore(chosen, device, from_cpu=entry.conditions["device"] == "cpu")


def _within(saved: SavedAttributes, submodule: str) -> SavedAttributes:
    """Return the attributes of a submodule and its helper objects, by paths relative to the submodule."""
    if not submodule:
        return {path: attributes for path, attributes in saved.items() if not is_shared(path)}
    return {
        path.removeprefix(submodule).removeprefix("."): attributes
        for path, attributes in saved.items()
        if path == submodule or path.startswith((f"{submodule}.", f"{submodule}/"))
    }
