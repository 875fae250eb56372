"""A user's code, with every source of randomness and of hidden state. It knows nothing of Stagewise."""

import os
import random
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils import data

SIZES = {"training": 40, "validation": 11, "test": 7}


class Points(data.Dataset):
    def __init__(self, split="training", count=None, noise=0.1, features=4, shift=0):
        generator = torch.Generator().manual_seed(len(split))
        self.inputs = torch.randn(count or SIZES[split], features, generator=generator) + shift
        self.targets = (self.inputs[:, 0] > shift).long() + (self.inputs[:, 1] > shift).long()
        self.noise = noise if split == "training" else 0
        self.epoch = 0

    def __len__(self):
        return len(self.inputs)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        jitter = torch.randn(self.inputs.shape[1]) + np.random.randn() + random.random() + 0.01 * self.epoch
        return self.inputs[index] + self.noise * jitter, self.targets[index]


class Stream(data.IterableDataset):
    """Shuffles with a generator that runs on from epoch to epoch, and cannot say where it stands."""

    def __init__(self, split="training", count=None):
        self.points = Points(split, count)
        self.shuffler = random.Random(0) if split == "training" else None

    def __iter__(self):
        order = list(range(len(self.points)))
        if self.shuffler:
            self.shuffler.shuffle(order)
        return (self.points[index] for index in order)


class StatefulStream(data.IterableDataset):
    reads = 0

    def __init__(self, split="training", count=None):
        self.points = Points(split, count)
        self.position = self.passes = 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            StatefulStream.reads += 1
            yield self.points[(self.position * 3 + self.passes) % len(self.points)]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": np.int64(self.passes)}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], int(state["passes"])


def growing(split, epoch):
    return Points(split, count=16 + 8 * epoch if split == "training" else None)


class Epochs(data.Dataset):
    """Each sample is the number of its epoch."""

    epoch = 0

    def __len__(self):
        return 40

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.tensor(float(self.epoch))


def summed(samples):
    return sum(samples)


class Echo(nn.Module):
    """Its loss is the mean of its batch."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return batch.mean() + 0 * self.weight


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.2, norm=True, extra=False):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1d(width) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(width, 3)
        self.extra = nn.Linear(3, 3) if extra else nn.Identity()

    def forward(self, inputs):
        return self.extra(self.head(self.body(inputs)))


class WithUnused(Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.unused = nn.Linear(2, 2)


class TwoSources(Net):
    def forward(self, a, b):
        return sum(functional.cross_entropy(Net.forward(self, x), y) for x, y in filter(None, (a, b)))


class Algorithm(pl.LightningModule):
    """Written as research code is: one cfg, its own warm-up, and state in plain attributes."""

    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters()
        self.cfg = cfg
        self.net = Net(cfg.get("width", 8), norm=cfg.get("norm", True))
        self.temperature = 1.0
        self.seen = []

    def forward(self, inputs):
        return self.net(inputs)

    def on_train_epoch_start(self):
        self.temperature = 1 + 0.1 * self.current_epoch + 0.01 * random.random()

    def on_train_epoch_end(self):
        self.log("worst", torch.stack(self.seen).max())
        self.seen.clear()

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0]) / self.temperature, batch[1])
        self.seen.append(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss * (1 + 0.01 * self.global_step)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        torch.rand(3)
        self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))
        self.log("val_samples", float(len(batch[1])), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.cfg.lr)
        schedulers = torch.optim.lr_scheduler
        kind = self.cfg.get("schedule", "warm-up")
        if kind == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}
        if kind == "epoch":
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.5)]
        if kind == "one-cycle":
            scheduler = schedulers.OneCycleLR(optimizer, self.cfg.lr, self.trainer.estimated_stepping_batches)
        else:
            scheduler = schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 8))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ByHand(pl.LightningModule):
    """Two optimizers, one of which accumulates over three batches."""

    def __init__(self):
        super().__init__()
        self.net = Net()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        body, head = self.optimizers()
        self.manual_backward(functional.cross_entropy(self.net(batch[0]), batch[1]))
        for optimizer in (head, body) if self.global_step % 3 == 2 else (head,):
            optimizer.step()
            optimizer.zero_grad()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.body.parameters()), torch.optim.SGD(self.net.head.parameters(), 0.1, 0.9)


class Loaders(pl.LightningDataModule):
    """As in Lightning's tutorial: the sets exist only after the right call of setup."""

    def __init__(self, batch_size=8, sampler="shuffle"):
        super().__init__()
        self.batch_size, self.sampler = batch_size, sampler

    def setup(self, stage):
        if stage == "fit":
            self.training, self.validation = data.random_split(Points(count=51), [40, 11])
        if stage == "test":
            self.test = Points("test")

    def train_dataloader(self):
        if self.sampler == "combined":
            return {"a": data.DataLoader(self.training, 8, shuffle=True), "b": data.DataLoader(Points(count=13), 4)}
        if self.sampler == "buckets":
            return data.DataLoader(self.training, batch_sampler=Buckets())
        samplers = {
            "shuffle": data.RandomSampler(self.training),
            "weighted": data.WeightedRandomSampler(torch.arange(40.0), 40),
            "subset": data.SubsetRandomSampler(range(5, 37), torch.Generator().manual_seed(1)),
        }
        return data.DataLoader(self.training, self.batch_size, sampler=samplers[self.sampler])

    def val_dataloader(self):
        return data.DataLoader(self.validation, 4, drop_last=True)

    def test_dataloader(self):
        return data.DataLoader(self.test, 4)


class Buckets:
    def __iter__(self):
        return (random.sample(range(40), size) for size in (3, 9, 5, 7, 4))


class Journal(pl.Callback):
    """Notes every hook in its own state, so that a checkpoint shows any that was skipped or repeated."""

    def __init__(self):
        self.entries = []

    def note(self, trainer, hook):
        self.entries.append((hook, trainer.current_epoch, trainer.global_step))

    def on_train_epoch_start(self, trainer, module):
        self.note(trainer, "epoch start")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note(trainer, f"batch {batch_idx}")

    def on_validation_end(self, trainer, module):
        self.note(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.note(trainer, "epoch end")

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


class Slow(pl.Callback):
    """Takes as many seconds for each batch as the file `slow` says."""

    def on_train_batch_start(self, *_):
        file = Path("/proc/self/cwd/slow")  # by that way it is no data, so a test can change it in mid-run
        time.sleep(float(file.read_text()) if file.exists() else 0)


class Pause(pl.Callback):
    """Before each step that the file `pause` lists, waits until the file `waiting` is removed. Neither is data."""

    def on_train_batch_start(self, trainer, *_):
        steps, waiting = Path("/proc/self/cwd/pause"), Path("/proc/self/cwd/waiting")
        if steps.exists() and str(trainer.global_step) in steps.read_text().split():
            waiting.touch()
            while waiting.exists():
                time.sleep(0.05)


class Ledger(pl.Callback):
    """Notes each step that is trained, in the file `trained`."""

    def on_before_optimizer_step(self, trainer, *_):
        with Path("trained").open("a") as file:
            print(trainer.global_step + 1, file=file)


class Census(pl.Callback):
    """Each process notes where it runs, and how many parameters its optimizer has state for."""

    def on_train_end(self, trainer, module):
        optimizer = getattr(trainer.optimizers[0], "optim", trainer.optimizers[0])
        with Path("census").open("a") as file:
            where = [os.environ.get(name) for name in ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES")]
            print(trainer.global_step, trainer.global_rank, *where, len(optimizer.state), file=file)


class Crash(BaseException):
    """Stands for a kill, in the test's own process."""


class Saboteur(pl.Callback):
    """Reads `trouble` in the working directory: lines of "<hook> <step> <action>", each carried out once."""

    def strike(self, hook, trainer):
        file = Path("trouble")
        lines = file.read_text().splitlines() if file.exists() else []
        if not lines:
            return
        wanted_hook, step, action, *rank = lines[0].split()
        if (wanted_hook, int(step), int(rank[0]) if rank else 0) != (hook, trainer.global_step, trainer.global_rank):
            return
        file.write_text("\n".join(lines[1:]))
        if action == "crash":
            raise Crash
        if action == "bug":
            raise ValueError("the toy has a bug")
        if action == "out-of-memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total of 3 GiB.")
        if action == "wait":
            Path("waiting").write_text(str(os.getpid()))
            while Path("waiting").exists():
                time.sleep(0.05)
        elif action.endswith("-all"):
            os.killpg(0, getattr(signal, action.removesuffix("-all")))
        else:
            os.kill(os.getpid(), getattr(signal, action))


HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_save_checkpoint",
    "on_train_end",
)
for _hook in HOOKS:
    setattr(Saboteur, _hook, lambda self, trainer, *_, hook=_hook, **__: self.strike(hook, trainer))
