"""Gets a stage's splits from datasets, a data module or the module itself, the same in training and after it."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from stagewise.config.instantiate import locate, takes
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Split
from stagewise.config.tree import TARGET
from stagewise.data.loading.training_data import generation
from stagewise.data.prepared import tables_in
from stagewise.data.seeds import derive_seed, reseed
from stagewise.data.sources import DataSource
from stagewise.data.splits import build_provider, source_of
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.tables import TableLayout
from stagewise.training.parallel.process_group import ProcessGroup


class SplitProviders:
    """`provider` has the training data; it is None where only other splits are needed."""

    def __init__(
        self,
        settings: Settings,
        module: LightningModule,
        blocks: Blocks | None,
        process_group: ProcessGroup,
        table: TableLayout | None,
    ) -> None:
        """`table` is how the model has read its training table so far."""
        self.settings, self.module, self.blocks, self.process_group, self.table = (
            settings,
            module,
            blocks,
            process_group,
            table,
        )
        self.provider: Any = module if settings.data is None else None
        self.built_for = 0

    @property
    def datamodule(self) -> LightningDataModule | None:
        return self.provider if isinstance(self.provider, LightningDataModule) else None

    def build_training(self, epoch: int) -> None:
        self.built_for = generation(self.settings, epoch)
        if self.settings.data is not None:
            self.provider = build_provider(self.settings, "training", self.built_for, self.blocks, self.table)
            self.table = next((table.layout() for table in tables_in(self.provider)), None)

    def seed_next_setup(self, datamodule: LightningDataModule | None) -> None:
        """Lightning calls `setup` right after `prepare_data`, which draws numbers on some runs and ranks only."""
        owner: Any = datamodule or self.module

        def setup(stage: str) -> None:
            del owner.setup
            if datamodule is not None or owner is self.provider:
                self._set_up(owner, stage)
            else:
                reseed(derive_seed(self.settings.seed, "setup"))
                owner.setup(stage=stage)

        owner.setup = setup

    def _set_up(self, provider: Any, stage: str) -> None:
        with self.process_group.rank_zero_first():
            reseed(derive_seed(self.settings.seed, "setup"))
            provider.setup(stage=stage)

    def training(self, trainer: Trainer, epoch: int) -> DataSource:
        """The training data as built for `epoch`, which after a resume is not the current one."""
        if epoch != self.built_for and not isinstance(self.provider, LightningModule | LightningDataModule):
            self.build_training(epoch)
        progress: Any = trainer.fit_loop.epoch_progress.current
        current, progress.processed = progress.processed, epoch
        try:
            return source_of(self.provider, self.settings, "training", epoch, to_train=True)
        finally:
            progress.processed = current

    def provider_of(self, split: Split, trainer: Trainer) -> Any:
        """The holder of a split to evaluate."""
        spec = self.settings.split(split)
        serves_both = self.datamodule is not None and spec is not None and spec == self.settings.split("training")
        if self.settings.data is None or (serves_both and spec and not takes(locate(spec[TARGET]), "split")):
            return self.provider
        with self.process_group.rank_zero_first():
            provider = build_provider(self.settings, split, blocks=self.blocks, table=self.table)
        # Lightning's documentation builds the validation set in setup("fit"), and so does most code.
        if isinstance(provider, LightningDataModule) and split != "test":
            provider.trainer = trainer
            if trainer.local_rank == 0:
                provider.prepare_data()
            trainer.strategy.barrier()
            self._set_up(provider, "fit")
        return provider
