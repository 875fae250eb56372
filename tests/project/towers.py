"""A user's models that are made of blocks, with all that makes several processes differ from one."""

import os
import random
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils import data
from torchmetrics import Precision, Recall

WORDS, LENGTH = 23, 5


class Sentences(data.Dataset):
    """Some have no label at all."""

    def __init__(self, split="training", masked=True, seconds=0):
        self.seconds = seconds  # that a sample takes
        generator = torch.Generator().manual_seed(len(split))
        count = 72 if split == "training" else 13
        self.tokens = torch.randint(WORDS, (count, LENGTH), generator=generator)
        labelled = torch.rand(count, LENGTH, generator=generator) < torch.rand(count, 1, generator=generator) ** 2
        self.labels = self.tokens.roll(1, 1).masked_fill(~labelled & masked, -100)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.tokens[index], self.labels[index]


class Block(nn.Module):
    """It reads `memory` twice, as all other blocks do."""

    def __init__(self, width, norm):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)
        self.key, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width, momentum=None if norm == "cumulative" else 0.1) if norm else None

    def forward(self, hidden, memory):
        hidden = hidden + (hidden @ self.key(memory).mT).softmax(-1) @ self.value(memory)
        if self.norm:
            hidden = self.norm(hidden.mT).mT
        return hidden + functional.dropout(self.down(self.up(hidden).tanh()), 0.2, self.training)


class Tower(nn.Module):
    def __init__(self, width=10, blocks=2, norm=None, repeats=1, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width, sparse=sparse)
        self.blocks = nn.ModuleList(Block(width, norm) for _ in range(blocks))
        self.head = nn.Linear(width, WORDS)
        if not sparse:
            self.head.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.unused = nn.Linear(2, 1)
        self.seldom = nn.Linear(width, width)
        self.repeats = repeats

    def forward(self, tokens):
        hidden = memory = self.embedding(tokens)
        if tokens[0, 0] < 2:
            hidden = self.seldom(hidden)
        for block in [*self.blocks] * self.repeats:
            hidden = block(hidden, memory)
        return self.temperature * self.head(hidden).mT


def penalty(output, target):
    return output.square().mean()


class Learner(pl.LightningModule):
    """Logs in each of Lightning's ways, and adds noise to its gradients."""

    def __init__(self, keeps=None, **arguments):
        super().__init__()
        self.net = Tower(**arguments)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WORDS)
        self.mean_loss = torchmetrics.MeanMetric()
        self.training_loss = torchmetrics.MeanMetric()
        scores = [kind("multiclass", num_classes=WORDS, average="macro") for kind in (Precision, Recall)]
        self.training_scores = torchmetrics.MetricCollection(scores)
        self.scores = self.training_scores.clone(prefix="val_")
        self.keeps, self.kept = keeps, []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = functional.cross_entropy(logits, batch[0])
        self.training_loss(loss)
        self.log("mean", self.training_loss, on_step=True, on_epoch=True)
        self.training_scores.update(logits, batch[0])
        self.log_dict(self.training_scores, on_step=False, on_epoch=True)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.net.temperature.grad += 0.01 * (torch.randn(()) + random.random())

    def validation_step(self, batch, batch_idx):
        with Path("validated").open("a") as file:
            print(self.global_step, batch_idx, os.environ.get("LOCAL_RANK", 0), file=file)
        logits = self.net(batch[0])
        loss = functional.cross_entropy(logits, batch[0])
        self.log("val_loss", loss, sync_dist=True)
        self.log("val_samples", float(len(logits)), reduce_fx="sum")
        self.accuracy(logits, batch[0])
        self.log("val_accuracy", self.accuracy)
        self.mean_loss.update(loss)
        self.scores.update(logits, batch[0])
        self.log_dict(self.scores)
        if self.keeps == "all" or (self.keeps == "late" and batch_idx > 2):
            self.kept.append(loss)
        if self.keeps == "globally":
            KEPT.append(loss)
        if self.keeps == "running":
            self.log("val_running", self.mean_loss.compute())

    def on_validation_epoch_end(self):
        self.log("val_mean", self.mean_loss.compute() + torch.rand(()))
        self.mean_loss.reset()
        for kept in (self.kept, KEPT):
            if kept:
                self.log("val_kept", torch.stack(kept).cumsum(0).mean())
                kept.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 8}]


KEPT = []


class Stack(nn.Module):
    """Layers of one size, and one of the habits that several processes cannot follow."""

    def __init__(self, habit=None, width=8, layers=3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.habit, self.calls, self.kept = habit, 0, [self.head.weight] if habit == "keeps a weight" else []
        self.norm = nn.SyncBatchNorm(width) if habit == "SyncBatchNorm" else nn.Identity()
        if habit == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.layers[0])
        if habit == "lazy":
            self.head = nn.LazyLinear(WORDS)
        if habit == "masks a gradient":
            self.head.weight.register_hook(torch.triu)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for number, layer in enumerate(self.layers):
            drops = self.habit == ("drops layers" if self.training else "exits early")
            if not (drops and number == tokens[0, 0] % len(self.layers)):
                hidden = layer(hidden).tanh() * (random.random() if self.habit == "draws" else 1)
        if self.habit == "counts":
            self.calls += 1
        if self.habit == "reads a block":
            hidden = hidden @ self.layers[0].weight
        if self.kept:
            return (hidden @ self.kept[0].T).mT
        return self.head(hidden).mT


class Wide(nn.Module):
    """It sets all weights once more at the end of its constructor, as many models do."""

    def __init__(self, width, layers):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        for layer in self.layers:
            nn.init.uniform_(layer.weight, -0.01, 0.01)
        Path(f"built-{os.environ.get('RANK', 0)}").write_text(str(peak_memory()))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden).mT


def peak_memory():
    """Of this process, in bytes."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class DiesWhileSaving(pl.Callback):
    """If the file `dies` exists, the second rank is killed once it has begun to write its share of step 3."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == 2 and Path("dies").exists():
            plain_save = torch.save

            def save_and_die(value, file, *args, **kwargs):
                plain_save(value, file, *args, **kwargs)
                if list(Path().glob("results/_store/*/checkpoints/.step-00000003*/__1_*")):
                    Path("dies").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)

            torch.save = save_and_die


class Holding(pl.Callback):
    """In an evaluation job, each process notes how many weights it holds."""

    def on_validation_start(self, trainer, module):
        if trainer.state.fn != "fit":
            count = sum(getattr(one, "_local_tensor", one).numel() for one in module.parameters())
            Path(f"held-{os.getpid()}-{time.monotonic_ns()}").write_text(str(count))

    on_test_start = on_validation_start


class CountingWeights(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("nonzero", float(sum((weight != 0).sum().item() for weight in module.parameters())))


class WritingBatches(pl.Callback):
    def __init__(self, mode):
        self.mode = mode

    def on_validation_start(self, *_):
        self.file = Path("batches").open(self.mode)  # noqa: SIM115

    def on_validation_batch_end(self, trainer, module, outputs, batch, number):
        print(number, file=self.file)

    def on_validation_end(self, *_):
        self.file.close()
