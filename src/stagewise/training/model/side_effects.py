"""Runs a model for Stagewise's own purposes, without changing what the model does next."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule
from torch import nn

from stagewise.data.seeds import generators_restored
from stagewise.patches import of_lightning
from stagewise.user_state.snapshot import Snapshot


@contextmanager
def without_side_effects(root: nn.Module, snapshot: Snapshot | None = None) -> Iterator[None]:
    """Context without logging or gradients. On exit, the modules' state is restored from the snapshot."""
    snapshot = snapshot or Snapshot({"": root})
    with ExitStack() as undoing, generators_restored(), torch.no_grad():
        undoing.callback(snapshot.restore)
        for module in root.modules():
            if isinstance(module, LightningModule):
                undoing.enter_context(of_lightning.without_logging(module))
        yield
