"""Models and data with attributes to ramp."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mixing
import stagewise


def points(split="training"):
    inputs = torch.randn(50, 3, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs[:, :1] * 2 + 1)


class Tempered(nn.Module):
    def __init__(self, temperature=1.0, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.temperature, self.dropout, self.drop = (
            nn.Linear(3, 1),
            temperature,
            dropout,
            nn.Dropout(dropout),
        )
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, inputs):
        return self.drop(self.line(inputs)) / self.temperature + self.offset


def shifted(batch, by=0.0):
    return batch[0] + by, batch[1]


class Own(pl.LightningModule):
    def __init__(self, temperature=1.0, overwrites=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = Tempered()

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.net(batch[0]) / self.hparams.temperature, batch[1])

    def on_train_epoch_end(self):
        if self.hparams.overwrites:
            self.hparams.temperature = 5.0

    def configure_optimizers(self):
        line = self.net.line
        return torch.optim.SGD([{"params": [line.weight]}, {"params": [line.bias], "lr": 0.01}], 0.1)


class Module(pl.LightningDataModule):
    def __init__(self, level=0.0):
        super().__init__()
        self.level = level
        self.samples = mixing.Indexed(0, 40, level)

    def train_dataloader(self):
        return DataLoader(self.samples, 8)


class Windows(mixing.Indexed):
    def __len__(self):
        return self.size // int(self.level)


class Rewarded(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, batch):
        numbers = batch[:, :1].float()
        return {
            "loss": super().forward(numbers).square().mean(),
            "reward": numbers.mean(),
            "kl": 0.25,
            "logits": numbers,
        }


class Copied(Own):
    def __init__(self, temperature=1.0):
        super().__init__(temperature)
        self.temperature = temperature

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.net(batch[0]) / self.temperature, batch[1])


class Levels(torch.utils.data.Dataset):
    def __init__(self, level=1.0):
        self.level = level

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((3,), self.level), torch.zeros(1)


class Precomputed(Levels):
    def __init__(self, level=1.0):
        super().__init__(level)
        self.rows = [(torch.full((3,), self.level), torch.zeros(1))] * 40

    def __getitem__(self, index):
        return self.rows[index]


class Extended(Levels):
    def __getitem__(self, index):
        return super().__getitem__(index % 2)


class Hoisted(torch.utils.data.IterableDataset):
    def __init__(self, level=1.0):
        self.level = level

    def __iter__(self):
        level = self.level
        for _ in range(40):
            yield torch.full((3,), level), torch.zeros(1)


class Lazy(Hoisted):
    def __iter__(self):
        return ((torch.full((3,), self.level), torch.zeros(1)) for _ in range(40))


class Mixing(pl.LightningDataModule):
    def __init__(self, in_loader):
        super().__init__()
        self.in_loader = in_loader

    def train_dataloader(self):
        mix = stagewise.Mix([Levels(1.0), Levels(2.0)], [1, 1])
        return DataLoader(mix, batch_size=4) if self.in_loader else mix
