"""Builds a stage's splits from its settings."""

from dataclasses import replace
from typing import Any

from stagewise.config.instantiate import build, build_callable
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import SPLITS, Split
from stagewise.data.orders import InOrder
from stagewise.data.prepared import Prepared, align_tables, portion
from stagewise.data.seeds import derive_seed, reseed
from stagewise.data.sources import DataSource, as_source
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.tables import TableLayout
from stagewise.errors import StagewiseError

LOADER_METHODS = {"training": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}


def offered_arguments(settings: Settings) -> tuple[str, ...]:
    """What a dataset gets without the config saying so, if it takes them."""
    return ("split", "epoch") if settings.loader.rebuild_every_epochs else ("split",)


def build_provider(
    settings: Settings, split: Split, epoch: int = 0, blocks: Blocks | None = None, table: TableLayout | None = None
) -> Any:
    """The dataset or data module of a split. Its tables are read like `table`, the model's training table.

    All splits get the same seed, so that a random division into splits comes out the same for each.
    """
    spec = settings.split(split)
    if spec is None:
        return None
    reseed(derive_seed(settings.seed, "data", epoch))
    is_held_out = settings.is_held_out(split)
    offered = {"split": "training" if is_held_out else split, "epoch": epoch}
    provider = build(spec, offered={name: offered[name] for name in offered_arguments(settings)})
    if not (settings.blocks and split == "training"):  # there, the fit has read them as they stand
        align_tables(provider, table, may_drop_columns=split != "training")
    if is_held_out or (split == "training" and any(map(settings.is_held_out, SPLITS))):
        provider = portion(provider, settings.holdout, split)
    return Prepared(provider, blocks) if blocks else provider


def source_of(provider: Any, settings: Settings, split: Split, epoch: int = 0, *, to_train: bool = False) -> DataSource:
    """`provider` is a dataset, or has Lightning's loader methods and is set up."""
    has_methods = hasattr(provider, LOADER_METHODS[split])
    if has_methods:
        reseed(derive_seed(settings.seed, "loader", epoch))
        provider = getattr(provider, LOADER_METHODS[split])()
    source = as_source(
        provider, shuffle=to_train and settings.loader.shuffle is not False, from_loader_method=has_methods
    )
    if to_train and settings.loader.shuffle and any(type(part.order) in (InOrder, type(None)) for part in source.parts):
        raise StagewiseError(
            "loader.shuffle is true, but the training data is a stream or a DataLoader that does not shuffle. "
            "Shuffle there, and remove loader.shuffle."
        )
    if settings.loader.collate:
        collate = build_callable(settings.loader.collate)
        source.parts = [replace(part, collate=collate) for part in source.parts]
    return source


def worker_count(settings: Settings, source: DataSource) -> int:
    return source.parts[0].workers if settings.loader.workers is None else settings.loader.workers
