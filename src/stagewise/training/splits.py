"""Gets a stage's splits from datasets, a data module or the module itself, the same in training and after it."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from stagewise.config.objects import locate, takes
from stagewise.config.schema import Settings
from stagewise.config.tree import TARGET
from stagewise.config.values import Split
from stagewise.data.blocks import Blocks
from stagewise.data.prepared import tables_in
from stagewise.data.seeds import derive, reseed
from stagewise.data.sources import Source
from stagewise.data.splits import build_holder, source_of
from stagewise.data.tables import TableLayout
from stagewise.data.training import generation
from stagewise.training.team import Team


class Splits:
    """`holder` has the training data; it is None where only other splits are needed."""

    def __init__(
        self, settings: Settings, module: LightningModule, blocks: Blocks | None, team: Team, table: TableLayout | None
    ) -> None:
        """`table` is how the model has read its training table so far."""
        self.settings, self.module, self.blocks, self.team, self.table = settings, module, blocks, team, table
        self.holder: Any = module if settings.data is None else None
        self.built_for = 0

    @property
    def datamodule(self) -> LightningDataModule | None:
        return self.holder if isinstance(self.holder, LightningDataModule) else None

    def build_training(self, epoch: int) -> None:
        self.built_for = generation(self.settings, epoch)
        if self.settings.data is not None:
            self.holder = build_holder(self.settings, "training", self.built_for, self.blocks, self.table)
            self.table = next((table.layout() for table in tables_in(self.holder)), None)

    def seed_next_setup(self, datamodule: LightningDataModule | None) -> None:
        """Lightning calls `setup` right after `prepare_data`, which draws numbers on some runs and ranks only."""
        owner: Any = datamodule or self.module

        def setup(stage: str) -> None:
            del owner.setup
            if datamodule is not None or owner is self.holder:
                self._set_up(owner, stage)
            else:
                reseed(derive(self.settings.seed, "setup"))
                owner.setup(stage=stage)

        owner.setup = setup

    def _set_up(self, holder: Any, stage: str) -> None:
        with self.team.in_turns():
            reseed(derive(self.settings.seed, "setup"))
            holder.setup(stage=stage)

    def training(self, trainer: Trainer, epoch: int) -> Source:
        """The training data as built for `epoch`, which after a resume is not the current one."""
        if epoch != self.built_for and not isinstance(self.holder, LightningModule | LightningDataModule):
            self.build_training(epoch)
        progress: Any = trainer.fit_loop.epoch_progress.current
        current, progress.processed = progress.processed, epoch
        try:
            return source_of(self.holder, self.settings, "training", epoch, to_train=True)
        finally:
            progress.processed = current

    def holder_of(self, split: Split, trainer: Trainer) -> Any:
        """The holder of a split to evaluate."""
        spec = self.settings.split(split)
        serves_both = self.datamodule is not None and spec is not None and spec == self.settings.split("training")
        if self.settings.data is None or (serves_both and spec and not takes(locate(spec[TARGET]), "split")):
            return self.holder
        with self.team.in_turns():
            holder = build_holder(self.settings, split, blocks=self.blocks, table=self.table)
        # Lightning's documentation builds the validation set in setup("fit"), and so does most code.
        if isinstance(holder, LightningDataModule) and split != "test":
            holder.trainer = trainer
            if trainer.local_rank == 0:
                holder.prepare_data()
            trainer.strategy.barrier()
            self._set_up(holder, "fit")
        return holder
