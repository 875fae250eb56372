"""Builds the providers of a stage's splits, in the same way for training and evaluation.

A provider is a dataset, a loader, a data module, or the Lightning module itself.
"""

from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from stagewise.config.instantiate import build_callable, locate, takes
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Split
from stagewise.config.tree import TARGET
from stagewise.data.data_sources import DataSource, as_source
from stagewise.data.loading.training_data import build_epoch
from stagewise.data.orders import InOrder
from stagewise.data.prepared import tables_in
from stagewise.data.seeds import derive_seed, fixed_entropy, reseed
from stagewise.data.splits import LOADER_METHODS, build_provider
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.tables import TableLayout
from stagewise.errors import StagewiseError
from stagewise.training.lightning.internals import pretending_epoch, unwrap_combined_loader
from stagewise.training.lightning.pytorch_lightning_classes import adopt
from stagewise.training.parallel.process_group import ProcessGroup


class SplitProviders:
    """Holds the provider of the training split, and builds those of the other splits on request."""

    def __init__(
        self,
        settings: Settings,
        module: LightningModule,
        blocks: Blocks | None,
        process_group: ProcessGroup,
        table: TableLayout | None,
    ) -> None:
        """`table` is the layout with which the model has read its training table so far."""
        self.settings = settings
        self.module = module
        self.blocks = blocks
        self.process_group = process_group
        self.table = table
        self.provider: Any = module if settings.data is None else None  # of the training split; None until built
        self.built_for = 0  # the epoch that the provider was built for

    @property
    def datamodule(self) -> LightningDataModule | None:
        return self.provider if isinstance(self.provider, LightningDataModule) else None

    def build_training(self, epoch: int) -> None:
        self.built_for = build_epoch(self.settings, epoch)
        if self.settings.data is not None:
            self.provider = adopt(build_provider(self.settings, "training", self.built_for, self.blocks, self.table))
            self.table = next((table.layout() for table in tables_in(self.provider)), None)

    def seed_next_setup(self, datamodule: LightningDataModule | None) -> None:
        """Make the next call of `setup` start from a fixed seed.

        Lightning calls it right after `prepare_data`, which draws random numbers only on some runs and ranks.
        """
        owner: Any = datamodule or self.module

        def setup(stage: str) -> None:
            del owner.setup  # uncovers the class's own method
            if datamodule is not None or owner is self.provider:
                self._set_up(owner, stage)
            else:
                reseed(derive_seed(self.settings.seed, "setup"))
                owner.setup(stage=stage)

        owner.setup = setup

    def _set_up(self, provider: Any, stage: str) -> None:
        with self.process_group.rank_zero_first(), fixed_entropy(stage):
            reseed(derive_seed(self.settings.seed, "setup"))
            provider.setup(stage=stage)

    def training_source(self, trainer: Trainer, epoch: int) -> DataSource:
        """Return the training data as built for `epoch`, which after a resume may be an earlier epoch."""
        if epoch != self.built_for and not isinstance(self.provider, LightningModule | LightningDataModule):
            self.build_training(epoch)
        with pretending_epoch(trainer, epoch):
            return source_of(self.provider, self.settings, "training", epoch, to_train=True)

    def provider_of(self, split: Split, trainer: Trainer) -> Any:
        """Return the provider of an evaluation split, set up so that its loader method can be called."""
        spec = self.settings.split(split)
        serves_both = self.datamodule is not None and spec is not None and spec == self.settings.split("training")
        if self.settings.data is None or (serves_both and spec and not takes(locate(spec[TARGET]), "split")):
            return self.provider
        with self.process_group.rank_zero_first():
            provider = adopt(build_provider(self.settings, split, blocks=self.blocks, table=self.table))
        # Lightning's documentation builds the validation set in setup("fit"), and so does most code.
        if isinstance(provider, LightningDataModule) and split != "test":
            provider.trainer = trainer
            if trainer.local_rank == 0:
                provider.prepare_data()
            trainer.strategy.barrier()
            self._set_up(provider, "fit")
        return provider


def source_of(provider: Any, settings: Settings, split: Split, epoch: int = 0, *, to_train: bool = False) -> DataSource:
    """Return a provider's datasets as a DataSource. A provider with Lightning's loader methods must be set up first."""
    built, has_loader_method = provider, hasattr(provider, LOADER_METHODS[split])
    if has_loader_method:
        reseed(derive_seed(settings.seed, "loader", epoch))
        with fixed_entropy(split):
            provider = getattr(provider, LOADER_METHODS[split])()
    shuffle = to_train and settings.loader.shuffle is not False
    source = as_source(unwrap_combined_loader(provider), shuffle=shuffle, from_loader_method=has_loader_method)
    source.provider = built
    keeps_order = any(part.order is None or type(part.order) is InOrder for part in source.parts)
    if to_train and settings.loader.shuffle and keeps_order:
        raise StagewiseError(
            "loader.shuffle is true, but the training data is a stream or a DataLoader that does not shuffle. "
            "Shuffle there, and remove loader.shuffle."
        )
    if settings.objective and getattr(locate(settings.objective[TARGET]), "takes_rows", False):
        source.parts = [replace(part, collate=list) for part in source.parts]
    elif settings.loader.collate:
        with fixed_entropy(split, derive_seed(settings.seed, "collate")):
            collate = build_callable(settings.loader.collate)
        source.parts = [replace(part, collate=collate) for part in source.parts]
    return source
