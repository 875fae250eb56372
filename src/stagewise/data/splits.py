"""Builds a stage's splits from its settings."""

from typing import Any

from stagewise.config.instantiate import build
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import SPLITS, Split
from stagewise.data.data_sources import DataSource
from stagewise.data.prepared import Prepared, align_tables, portion
from stagewise.data.seeds import derive_seed, fixed_entropy, reseed
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.tables import TableLayout

LOADER_METHODS = {"training": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}


def offered_arguments(settings: Settings) -> tuple[str, ...]:
    """Return the names of the arguments that a dataset is given automatically, if it accepts them."""
    return ("split", "epoch") if settings.loader.rebuild_every_epochs else ("split",)


def build_provider(
    settings: Settings, split: Split, epoch: int = 0, blocks: Blocks | None = None, table: TableLayout | None = None
) -> Any:
    """Build a split's dataset or data module. Its tables are aligned with `table`, the training table's layout.

    All splits get the same seed, so that a random split in the user's code is the same for each.
    """
    spec = settings.split(split)
    if spec is None:
        return None
    reseed(derive_seed(settings.seed, "data", epoch))
    is_held_out = settings.is_held_out(split)
    offered = {"split": "training" if is_held_out else split, "epoch": epoch}
    with fixed_entropy(str(offered["split"])):
        provider = build(spec, offered={name: offered[name] for name in offered_arguments(settings)})
    if not (settings.blocks and split == "training"):  # the blocks were fitted on these tables unaligned
        align_tables(provider, table, may_drop_columns=split != "training", by_name=bool(settings.blocks))
    if is_held_out or (split == "training" and any(map(settings.is_held_out, SPLITS))):
        provider = portion(provider, settings.holdout, split)
    return Prepared(provider, blocks) if blocks else provider


def worker_count(settings: Settings, source: DataSource) -> int:
    return source.parts[0].workers if settings.loader.workers is None else settings.loader.workers
