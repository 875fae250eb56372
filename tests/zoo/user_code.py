"""What the zoo's configs name as their targets. It knows nothing of Stagewise."""

import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler


def samples(file, split):
    return torch.load(file)[split]


class Perceptron(nn.Module):
    """Has only matrices, which is all that Muon takes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh())
        self.head = nn.Linear(8, 3, bias=False)

    def forward(self, inputs, labels):
        logits = self.head(self.backbone(inputs))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


class SparseTable(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(6, 3, sparse=True)

    def forward(self, inputs, labels):
        logits = self.table((inputs > 0).sum(1))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def slowly_falling(step):
    return 1 / (1 + 0.1 * step)


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def chained(optimizer):
    parts = [lr_scheduler.ConstantLR(optimizer, 0.5, 7), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.ChainedScheduler(parts)


class Classifier(Perceptron, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lr = 0.1  # which LearningRateFinder sets
        self.batch_size = 4  # which BatchSizeFinder sets

    def training_step(self, batch, batch_idx):
        return self(**batch)["loss"]

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch)["loss"], batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], self.lr, 0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer)


class PredictionWriter(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, pl_module, prediction, *_):
        torch.save(prediction, "prediction.pt")


class PlainBar(pl.callbacks.ProgressBar):
    def disable(self):
        pass

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        print(batch_idx, "of", self.total_train_batches, self.get_metrics(trainer, pl_module))


@torch.no_grad()
def shrink_head(trainer, module):
    module.head.weight.mul_(0.9)


def batch_size(batch):
    return len(batch["labels"])


class Killer(pl.Callback):
    """In the first attempt, kills its process after so many steps, once a checkpoint is whole."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and "ZOO_KILLS" in os.environ:
            while not any(Path(trainer.default_root_dir, "checkpoints").glob("step-*.ckpt")):
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGKILL)
