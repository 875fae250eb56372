"""Points on the arms of a spiral. The more turns it has, the harder it is to tell the arms apart."""

import math

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split


class SpiralDataModule(pl.LightningDataModule):
    def __init__(self, arms, turns, sizes, batch_size, num_workers=0, pin_memory=False):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage=None):
        generator = torch.Generator().manual_seed(0)
        count, arms = sum(self.hparams.sizes), self.hparams.arms
        arm = torch.arange(count) % arms
        radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
        angle = 2 * math.pi * (radius * self.hparams.turns + arm / arms) + 0.2 * torch.randn(count, generator=generator)
        points = torch.stack([angle.cos(), angle.sin()], dim=1) * radius[:, None]
        splits = random_split(TensorDataset(points, arm), list(self.hparams.sizes), generator)
        self.data_train, self.data_val, self.data_test = splits

    def loader(self, dataset, shuffle=False):
        options = {name: self.hparams[name] for name in ("batch_size", "num_workers", "pin_memory")}
        return DataLoader(dataset, shuffle=shuffle, **options)

    def train_dataloader(self):
        return self.loader(self.data_train, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.data_val)

    def test_dataloader(self):
        return self.loader(self.data_test)
