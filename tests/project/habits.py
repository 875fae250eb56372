"""A user's code that keeps state where researchers keep it: in attributes, hooks, helpers and globals."""

import collections
import dataclasses
import enum
import itertools
import os
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils import data

import toys

ANIMALS = ["cat", "dog", "bird", "fish", "horse", "sheep", "cow", "frog"]
GLOBALS = {"scale": 1.0}


def note(file, *values):
    with Path(file).open("a") as opened:
        print(*values, file=opened)


class Animals(data.Dataset):
    """Numbers its labels in the order of a set."""

    def __init__(self, split):
        self.numbers = {name: number for number, name in enumerate(set(ANIMALS))}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.eye(8)[index], self.numbers[ANIMALS[index]]


class Naming(nn.Linear):
    """Gives its outputs in the alphabet's order, whatever numbers the labels have."""

    def __init__(self):
        super().__init__(8, 8)
        self.order = [ANIMALS.index(name) for name in set(ANIMALS)]

    def forward(self, inputs):
        return super().forward(inputs) + 0.1 * torch.tensor(self.order)


def line(split="training", scale=1):
    inputs = torch.linspace(-1, 1, 16)[:, None]
    return data.TensorDataset(scale * inputs, 3 * inputs)


class Bytes(pl.LightningDataModule):
    """Scales its inputs after the move to the device, by what it has found in the training data."""

    def setup(self, stage):
        self.rows = line(scale=255)
        if stage == "fit":
            self.largest = self.rows.tensors[0].max()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / self.largest, batch[1]

    def train_dataloader(self):
        return data.DataLoader(self.rows, 16)

    val_dataloader = test_dataloader = train_dataloader


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(1, 1)

    def forward(self, inputs):
        return self.line(inputs)

    def training_step(self, batch, batch_idx):
        return functional.mse_loss(self.forward(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("error", functional.mse_loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD([own for own in self.parameters() if own.requires_grad], 0.3)


class Calibrated(Regression):
    """Has a scale that is set in training, and kept in the way that `kept` names."""

    def __init__(self, kept):
        super().__init__()
        self.save_hyperparameters({"kept": kept, "scale": 1.0})
        self.scale, self.meter = 1.0, Meter()

    def setup(self, stage):
        if stage == "fit" and self.hparams.kept == "layer from setup":
            self.line = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))

    def forward(self, inputs):
        scale = self.scale * self.meter.mean * self.hparams.scale * GLOBALS["scale"]
        scale *= float(os.environ.get("HABITS_SCALE", 1))
        if self.hparams.kept == "schedule":
            scale = 0.5 + self.global_step / self.trainer.max_steps
        return self.line(inputs) * scale

    def on_fit_start(self):
        if self.hparams.kept == "start hook":
            self.scale = 0.5

    def on_train_epoch_start(self):
        kept, scale = self.hparams.kept, 1 - 0.05 * self.current_epoch
        if kept == "attribute":
            self.scale = scale
        elif kept == "helper":
            self.meter.mean = scale
        elif kept == "hyperparameter":
            self.hparams.scale = scale
        elif kept in ("checkpoint hooks", "global"):
            GLOBALS["scale"] = scale
        elif kept == "nowhere":
            os.environ["HABITS_SCALE"] = str(scale)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = GLOBALS["scale"]

    def on_load_checkpoint(self, checkpoint):
        if self.hparams.kept == "checkpoint hooks":
            GLOBALS["scale"] = checkpoint["scale"]


class Wrapping(Regression):
    """Its setup cannot be called twice."""

    def setup(self, stage):
        self.line = nn.Sequential(self.line)


class Noisy(nn.Module):
    """Random also in eval mode."""

    def __init__(self, source):
        super().__init__()
        self.line, self.source, self.generator = nn.Linear(1, 1), source, torch.Generator()

    def forward(self, inputs):
        draws = {
            "global": lambda: torch.randn_like(inputs),
            "own": lambda: torch.randn(inputs.shape, generator=self.generator),
            "unseeded": lambda: float(np.random.default_rng().normal()),
            "none": lambda: 0,
        }
        return self.line(inputs) + 0.1 * draws[self.source]()


class HeadOnly(Regression):
    """Saves its head alone, and loads such a file in one of Lightning's two ways."""

    def __init__(self, refills):
        super().__init__()
        self.body, self.line = nn.Linear(1, 4).requires_grad_(False), nn.Linear(4, 1)
        self.refills, self.strict_loading = refills, refills

    def forward(self, inputs):
        return self.line(self.body(inputs))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: own for key, own in checkpoint["state_dict"].items() if "line" in key}

    def on_load_checkpoint(self, checkpoint):
        if self.refills:
            checkpoint["state_dict"] = {**self.state_dict(), **checkpoint["state_dict"]}


class SelfScaling(nn.Module):
    """Learns the scale of its inputs, and keeps it as extra state in the given form."""

    def __init__(self, form):
        super().__init__()
        self.form, self.line, self.scale = form, nn.Linear(1, 1), None

    def forward(self, inputs):
        if self.training:
            self.scale = inputs.abs().max().item()
        return self.line(inputs / (self.scale or 1))

    def get_extra_state(self):
        scales = [self.scale] if self.scale else []
        return {"dict": {"scale": scales}, "tensors": {"scale": torch.tensor(scales)}}.get(
            self.form, torch.tensor(scales)
        )

    def set_extra_state(self, state):
        scales = state["scale"] if isinstance(state, dict) else state
        self.scale = float(scales[0]) if len(scales) else None


class Numbers(data.Dataset):
    def __init__(self, split="training", count=32):
        self.count = int(Path("count").read_text()) if Path("count").exists() else count
        self.offset = int(Path("offset").read_text()) if Path("offset").exists() else 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor(index + self.offset)


class Witness(pl.LightningModule):
    """Notes the samples that it gets."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        batch = batch["number"] if isinstance(batch, dict) else batch
        note("seen", self.global_step, *batch.int().tolist())
        return (self.weight - batch.float().mean()) ** 2

    def validation_step(self, batch, batch_idx):
        note(f"seen in {self.trainer.state.fn.value}", 0, *batch.tolist())
        self.log("distance", (self.weight - 10).abs())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Prepares(pl.LightningDataModule):
    """Draws numbers the first time only, and then splits at random."""

    def prepare_data(self):
        if not Path("prepared.pt").exists():
            torch.save(torch.randn(9), "prepared.pt")

    def setup(self, stage):
        self.training, self.validation = data.random_split(Numbers(count=40), [32, 8])

    def train_dataloader(self):
        return data.DataLoader(self.training, 8, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(self.validation, 8)


class OwnSampler(data.DistributedSampler):
    pass


class Shard(data.IterableDataset):
    def __init__(self, whoami):
        self.whoami = whoami

    def __iter__(self):
        rank, size = self.whoami()
        return iter(torch.arange(32)[rank::size])


class ByRank(pl.LightningDataModule):
    """Takes each process's share itself, in the way that `how` names."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def setup(self, stage):
        self.batch_size = 8 // self.trainer.world_size if self.how == "batch size" else 8

    def train_dataloader(self):
        trainer, distributed = self.trainer, torch.distributed
        streams = {
            "stream": lambda: (distributed.get_rank(), distributed.get_world_size()),
            "environment": lambda: (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])),
        }
        if self.how in streams:
            return data.DataLoader(Shard(streams[self.how]), 8, num_workers=int(self.how == "environment"))
        if self.how == "local rank":
            return data.DataLoader(data.Subset(Numbers(), range(trainer.local_rank, 32, 2)), 8)
        sampler = OwnSampler(Numbers(), trainer.world_size, trainer.global_rank) if self.how == "sampler" else None
        return data.DataLoader(Numbers(), self.batch_size, sampler=sampler)

    val_dataloader = train_dataloader


class Shift:
    by = 0

    def __call__(self, value):
        return value + self.by


class Levelled(Numbers):
    level = 0

    def __init__(self, split="training"):
        super().__init__()
        self.transforms, self.cache = [Shift()], {}

    def __getitem__(self, index):
        self.cache[index] = True
        return self.transforms[0](torch.tensor(self.level))


class LevelledStream(data.IterableDataset):
    level = 0

    def __iter__(self):
        return (torch.tensor(self.level) for _ in range(32))


class Curriculum(Witness):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes

    def on_train_epoch_start(self):
        if self.changes == "each epoch":
            self.trainer.train_dataloader.dataset.level = self.current_epoch
        elif self.changes == "a transform":
            self.trainer.train_dataloader.dataset.transforms[0].by = self.current_epoch

    def on_train_batch_end(self, *_):
        if self.changes == "each step":
            self.trainer.train_dataloader.dataset.level = self.global_step
        elif self.changes == "the data module":
            self.trainer.datamodule.level = self.global_step


class Rebuilding(pl.LightningDataModule):
    """Its loader has the level that the module has last set."""

    level = 0

    def train_dataloader(self):
        self.dataset = Levelled()
        self.dataset.level = self.level
        return data.DataLoader(self.dataset, 8)


def set_level(worker_id):
    data.get_worker_info().dataset.level = 5


def initialised(split, streams, workers):
    return data.DataLoader(
        LevelledStream() if streams else Levelled(), 8, num_workers=workers, worker_init_fn=set_level
    )


class ForWorkersOnly(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        yield from torch.arange(32)[info.id :: info.num_workers]


class Forgetful(data.IterableDataset):
    """Shuffles in a buffer, which its state leaves out."""

    def __init__(self):
        self.read = 0

    def __iter__(self):
        buffer, chance = [], random.Random(0)
        while buffer or self.read < 200:
            while len(buffer) < 16 and self.read < 200:
                buffer.append(torch.tensor(self.read))
                self.read += 1
            yield buffer.pop(chance.randrange(len(buffer)))
        self.read = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def hugging_face_stream():
    import datasets

    numbers = datasets.Dataset.from_dict({"number": list(range(200))}).to_iterable_dataset(num_shards=4)
    return numbers.shuffle(seed=5, buffer_size=16).with_format("torch")


@dataclasses.dataclass
class Meter:
    mean: float = 1.0


class Tally:
    def __init__(self):
        self.total = 0.0


class Phase(enum.Enum):
    EARLY, LATE = 1.0, 2.0


Pair = collections.namedtuple("Pair", "old new")


class Remembering(toys.Algorithm):
    """Weighs its loss by the earlier ones, which it keeps in the given kind of attribute."""

    def __init__(self, kind):
        super().__init__({})
        self.kind = kind
        self.recent, self.counts = collections.deque(maxlen=3), collections.Counter()
        self.sums, self.lists = collections.defaultdict(float), collections.defaultdict(lambda: [1.0])
        self.meter, self.tallies, self.pair, self.phase = Meter(), {"loss": Tally()}, Pair(1.0, 1.0), Phase.EARLY
        self.large = torch.zeros(65536, 128) if kind == "large tensor" else None
        self.register_buffer("bank", torch.zeros(65536, 128) if kind == "large buffer" else None, persistent=False)
        self.net.shared = self.shared = []
        self.hidden = [nn.Linear(1, 1)]
        self.opaque = {"function": len, "count": 0}

    def on_train_start(self):
        self.first_weights = self.net.head.weight.detach().clone()

    def weight(self, loss):
        if self.kind == "deque":
            self.recent.append(loss)
            return sum(self.recent)
        if self.kind == "defaultdict":
            self.sums["loss"] += loss
            self.lists[self.global_step % 5].append(loss)
            return self.sums["loss"] + sum(self.lists[self.global_step % 5])
        if self.kind == "counter":
            self.counts.update("loss")
            return self.counts["s"]
        if self.kind == "dataclass":
            self.meter.mean += loss
            return self.meter.mean
        if self.kind == "objects made anew":
            self.tallies["loss"].total += loss
            if self.global_step % 4 == 0:
                self.tallies, self.phase = {"loss": Tally()}, Phase.LATE
            self.pair = Pair(self.pair.new, loss)
            return self.tallies["loss"].total + self.pair.old + self.phase.value
        if self.kind == "shared list":
            self.shared.append(loss)
            return sum(self.net.shared)
        if self.kind == "hidden module":
            self.hidden[0].bias.data += loss
            return 5 + self.hidden[0].bias.item()
        if self.kind == "tensor from the start":
            return 1 + (self.net.head.weight - self.first_weights).abs().sum().item()
        if self.kind == "opaque":
            self.opaque["count"] += 1
            return self.opaque["count"]
        tensor = self.large if self.kind == "large tensor" else self.bank
        tensor.data[self.global_step] = loss
        return tensor[:, 0].sum().item()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss / self.weight(loss.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Seldom(Witness):
    """Logs on the second batch of each epoch only."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            self.log("rare", float(self.global_step))
            self.log("rare_sum", float(self.global_step), on_step=False, on_epoch=True, reduce_fx="sum")
        return super().training_step(batch, batch_idx)


class Plain(pl.LightningModule):
    """Free of randomness, so that a stock Trainer can be the yardstick."""

    def __init__(self, norm):
        super().__init__()
        self.net = toys.Net(dropout=0, norm=norm)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def in_eval_mode():
    return toys.Net().eval()


class CachedPoints(toys.Points):
    def __init__(self, split, cache):
        super().__init__(split)
        Path(cache).mkdir(exist_ok=True)


class FiledJournal(toys.Journal):
    state_key = "Journal"

    def __init__(self, file):
        super().__init__()
        self.file = file


CALLS = itertools.count(1)


class Leaky(Witness):
    """Depends on an iterator, which no checkpoint holds, or on its rank."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def training_step(self, batch, batch_idx):
        factor = {"forward": next(CALLS), "update": 1, "rank": 1 + self.global_rank}[self.where]
        return super().training_step(batch, batch_idx) * factor

    def on_after_backward(self):
        if self.where == "update":
            for parameter in self.parameters():
                parameter.grad /= next(CALLS)


class ByWorker(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(index) + (data.get_worker_info() is not None)
