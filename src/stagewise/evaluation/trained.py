"""A trained model outside Lightning's loops, and the batches that it takes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from stagewise.checkpoints.loading import load_weights
from stagewise.config.objects import build
from stagewise.config.schema import Settings
from stagewise.config.values import Split
from stagewise.data.blocks import Blocks
from stagewise.data.seeds import reseed
from stagewise.data.splits import build_holder
from stagewise.training.modules import model_spec
from stagewise.training.team import Team
from stagewise.training.validating import evaluation_sets


def trained_model(settings: Settings, weights: Path, blocks: Blocks | None) -> nn.Module:
    reseed(settings.seed)
    model: nn.Module = build(model_spec(settings, blocks))
    if isinstance(model, LightningModule):
        model.configure_model()
    load_weights(model, weights, prefix="")
    return model.eval()


def holder_of(settings: Settings, split: Split, model: nn.Module, blocks: Blocks | None) -> Any:
    holder = model if settings.data is None else build_holder(settings, split, blocks=blocks)
    if isinstance(holder, LightningModule | LightningDataModule):
        holder.prepare_data()
        holder.setup("test" if split == "test" else "fit")
    return holder


def batches_of(settings: Settings, split: Split, holder: Any, limit: int | None) -> Iterator[Any]:
    for data in evaluation_sets(holder, settings, split, Team(), limit).values():
        try:
            yield from data
        finally:
            data.close()


def inputs_and_target(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != "labels"}, batch.get("labels")
    return batch, None


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors within an output, such as `logits` or `output/0`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, key if isinstance(key, str) and name == "output" else f"{name}/{key}")
    elif hasattr(value, "shape"):
        yield name, value
