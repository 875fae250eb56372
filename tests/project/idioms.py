"""Everyday Lightning, free of randomness, under each of its import names. A stock Trainer says what is right."""

from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

HOOKS = [
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start", "on_validation_batch_end"),
    *("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end", "teardown"),
]


def rows(count):
    inputs = torch.linspace(-1, 1, count * 2).reshape(count, 2).sin()
    return TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-1.0]]))


def noting(cls, owner):
    """Let each hook write its name and the counters to hooks.txt."""

    def wrapped(name):
        inner = getattr(cls, name)

        def hook(self, *args, **kwargs):
            trainer = self.trainer if owner == "module" else args[0]
            step = trainer.global_step if trainer.lightning_module.automatic_optimization else ""
            with Path("hooks.txt").open("a") as file:
                print(owner, name, trainer.current_epoch, step, file=file)
            return inner(self, *args, **kwargs)

        return hook

    for name in HOOKS:
        setattr(cls, name, wrapped(name))
    return cls


def classes(pl):
    class Data(pl.LightningDataModule):
        def __init__(self, count=32, batch_size=8, shift=0.0):
            super().__init__()
            self.save_hyperparameters()

        def setup(self, stage):
            self.training, self.validation = rows(self.hparams.count), rows(12)

        def train_dataloader(self):
            return DataLoader(self.training, self.hparams.batch_size)

        def val_dataloader(self):
            return DataLoader(self.validation, 6)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.hparams.shift, batch[1]

    class Base(pl.LightningModule):
        def __init__(self, lr=0.05):
            super().__init__()
            self.save_hyperparameters()
            self.body, self.head = nn.Sequential(nn.Linear(2, 4), nn.Tanh()), nn.Linear(4, 1)
            for parameter in self.parameters():
                parameter.data = torch.linspace(-0.5, 0.7, parameter.numel()).reshape(parameter.shape)

        def forward(self, inputs):
            return self.head(self.body(inputs))

        def error(self, batch):
            return (self(batch[0]) - batch[1]).square().mean()

        def training_step(self, batch, batch_idx):
            loss = self.error(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.error(batch))

        def adam(self, **options):
            return torch.optim.AdamW(self.parameters(), self.hparams.lr, **options)

        def configure_optimizers(self):
            return self.adam()

    class EpochSchedule(Base):
        def configure_optimizers(self):
            optimizer = self.adam()
            return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

    class OneCycle(Base):
        def configure_optimizers(self):
            optimizer = self.adam()
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    class Plateau(Base):
        def configure_optimizers(self):
            optimizer = self.adam()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    class LowersRateInValidation(Base):
        def on_validation_epoch_end(self):
            for group in self.optimizers().param_groups:
                group["lr"] /= 2

    class WarmsUpInOptimizerStep(Base):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            optimizer.param_groups[0]["lr"] = self.hparams.lr * min(1, (self.trainer.global_step + 1) / 6)

    class SkipsBatches(Base):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else {"loss": self.error(batch)}

    class ByHand(Base):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(self.error(batch))
                    self.clip_gradients(optimizer, 0.5, "norm")
                    optimizer.step()

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

        def configure_optimizers(self):
            body, head = torch.optim.Adam(self.body.parameters(), 0.05), torch.optim.SGD(self.head.parameters(), 0.1)
            return [body, head], [lr_scheduler.StepLR(head, 1, 0.5)]

    class Unfreezes(Base):
        def on_train_epoch_start(self):
            self.body.requires_grad_(self.current_epoch > 0)

    class ReadsMetrics(Base):
        def __init__(self):
            super().__init__()
            self.mean, self.scale = torchmetrics.MeanMetric(), 1.0

        def training_step(self, batch, batch_idx):
            loss = self.error(batch)
            self.mean(loss)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss * self.scale

        def on_train_epoch_end(self):
            self.scale = 1 + self.trainer.callback_metrics["mean"].item()
            self.hparams.lr *= 0.9
            self.optimizers().param_groups[0]["lr"] = self.hparams["lr"]

    class BuildsInSetup(Base):
        def setup(self, stage):
            self.gain = nn.Parameter(torch.tensor(len(self.trainer.datamodule.training) / 30))

        def forward(self, inputs):
            return super().forward(inputs) * self.gain

    class BringsItsCallbacks(Base):
        def configure_callbacks(self):
            return pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=1)

    class Closure(Base):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)

    class TakesAnIterator(Base):
        def training_step(self, dataloader_iter):
            return self.error(next(dataloader_iter)[0])

    class Watcher(pl.Callback):
        pass

    class Shrinks(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            pl_module.head.weight.data *= 1 - 0.01 * outputs["loss"]

    class Finetuning(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.body)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.body, optimizer)

    class TunedInParts(Base):
        def configure_optimizers(self):
            return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.05)

    noting(Base, "module")
    noting(Watcher, "callback")
    return SimpleNamespace(**locals())


new, old = classes(lightning.pytorch), classes(pytorch_lightning)


class Picklable(pytorch_lightning.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).square().mean()

    def on_train_end(self):
        torch.save(self, "whole.pt")

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


def perceptron():
    base = new.Base()
    return nn.Sequential(base.body, base.head)


def table(split):
    return rows(32 if split == "training" else 12)


def root_of_nothing(output, target):
    return (output - output).square().sum().sqrt()
