"""Gets a stage's training and validation data from datasets, a data module or the module itself."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from stagewise.config.objects import locate, takes
from stagewise.config.schema import Settings
from stagewise.config.tree import TARGET
from stagewise.data.blocks import Blocks
from stagewise.data.sources import Source
from stagewise.data.splits import build_holder, source_of
from stagewise.data.training import generation


class Splits:
    def __init__(self, settings: Settings, module: LightningModule, epoch: int, blocks: Blocks | None) -> None:
        self.settings, self.blocks = settings, blocks
        self.built_for = generation(settings, epoch)
        self.holder = module if settings.data is None else build_holder(settings, "training", self.built_for, blocks)
        self.datamodule = self.holder if isinstance(self.holder, LightningDataModule) else None

    def training(self, trainer: Trainer, epoch: int) -> Source:
        """The training data as built for `epoch`, which after a resume is not the current one."""
        if epoch != self.built_for and not isinstance(self.holder, LightningModule | LightningDataModule):
            self.holder, self.built_for = build_holder(self.settings, "training", epoch, self.blocks), epoch
        progress: Any = trainer.fit_loop.epoch_progress.current
        current, progress.processed = progress.processed, epoch
        try:
            return source_of(self.holder, self.settings, "training", epoch, to_train=True)
        finally:
            progress.processed = current

    def validation_holder(self, trainer: Trainer) -> Any:
        spec = self.settings.split("validation")
        serves_both = self.datamodule is not None and spec is not None and spec == self.settings.split("training")
        if self.settings.data is None or (serves_both and spec and not takes(locate(spec[TARGET]), "split")):
            return self.holder
        holder = build_holder(self.settings, "validation", blocks=self.blocks)
        if isinstance(holder, LightningDataModule):
            holder.trainer = trainer
            if trainer.local_rank == 0:
                holder.prepare_data()
            trainer.strategy.barrier()
            holder.setup("fit")
        return holder
