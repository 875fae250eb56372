"""More of a user's code: models with several outputs, tables, ties and a logger."""

import json
from pathlib import Path

import numpy as np
import psutil
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import nn

import toys


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("count", torch.randint(99, ()))
        self.register_buffer("strided", torch.randn(4, 6).t()[::2])
        self.half_ = nn.Parameter(torch.randn(3, dtype=torch.bfloat16))


class Grafted(toys.Net):
    """A branch whose gate is the second of three chunks of its modulation."""

    def __init__(self):
        super().__init__(dropout=0, norm=False)
        self.modulation = nn.Linear(4, 9)

    def forward(self, inputs):
        shift, gate, scale = self.modulation(inputs).chunk(3, dim=-1)
        return super().forward(inputs) + gate * (shift + scale)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.first, self.second = nn.Linear(4, 3), nn.Linear(4, 1), nn.Linear(1, 1)

    def forward(self, inputs):
        return {"kind": self.kind(inputs), "sizes": [first := self.first(inputs), self.second(first)]}


class Labelled(toys.Points):
    """Two targets, and a weight for each sample."""

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return inputs, {"kind": self.targets[index], "size": inputs[2:3]}, inputs[3].abs()


class Linear(nn.Linear):
    def __init__(self, in_features=4, out_features=3):
        super().__init__(in_features, out_features)


class WithEmbeddings(nn.Module):
    def __init__(self, in_features, categories, out_features):
        super().__init__()
        self.table = nn.Embedding(categories[0], out_features)
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, numbers, categories):
        return self.linear(numbers) + self.table(categories[:, 0])


class Dicey(Linear):
    def forward(self, inputs):
        return super().forward(inputs) + torch.rand_like(inputs[:, :1])


class Centre:
    def fit(self, values):
        self.median = np.median(values, axis=0)

    def transform(self, values):
        return values - self.median

    def inverse_transform(self, values):
        return values + self.median


class Scripted:
    """A metric whose values in turn are given, for the step in the file `step`."""

    def __init__(self, values):
        self.values = values

    def __call__(self, output, target):
        return torch.tensor(float(self.values[min(int(Path("step").read_text()), len(self.values)) - 1]))


class NoteStep(toys.pl.Callback):
    def on_validation_start(self, trainer, module):
        Path("step").write_text(str(trainer.global_step))


def after_five(history):
    return "five steps" if history.steps >= 5 else None


class Diary(Logger):
    name, version = "diary", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        with Path("diary").open("a") as file:
            print(step, file=file)

    def finalize(self, status):
        Path("status").write_text(status)


class Chatty(toys.Algorithm):
    def on_validation_epoch_end(self):
        self.logger.experiment.add_scalar("own", 1.0, self.global_step)


class Mirrored(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        if tied:
            self.second.weight = self.first.weight

    def forward(self, inputs):
        return self.second(self.first(inputs))


class Annealed(toys.Algorithm):
    """Its rate falls to zero over the steps that it is told."""

    def __init__(self, total, as_lambda):
        super().__init__({})
        self.total, self.as_lambda = total, as_lambda

    def configure_optimizers(self):
        optimizer, total = torch.optim.SGD(self.parameters(), 0.06), self.total
        if self.as_lambda:
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        else:
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Overflow(toys.pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 12:
            module.model.head.bias.data[0] = float("inf")


class Masked(Linear):
    """Never answers with its last class, by a weight that is infinite from the start."""

    def __init__(self):
        super().__init__(4, 4)
        self.bias.data[3] = -float("inf")


def random_part(split):
    parts = torch.utils.data.random_split(toys.Points(count=40, noise=0), [24, 16])
    return parts[split != "training"]


class Warming(Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.warmth = 0

    def forward(self, inputs):
        self.warmth += self.training
        return super().forward(inputs)


class Lazy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Linear(5, 3))


class TorchScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.jit.script(toys.Net())

    def forward(self, x):
        return self.net(x)


class Listeners(Callback):
    """Each process notes the addresses on which it listens."""

    def on_train_end(self, trainer, module):
        sockets = psutil.Process().net_connections()
        addresses = [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN]
        Path(f"listeners-{trainer.global_rank}").write_text(json.dumps(addresses))


class HidesItsLength(Annealed):
    def __init__(self, total, kind):
        super().__init__(total, as_lambda=False)
        self.kind = kind

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.SGD(self.parameters(), 0.06), torch.optim.lr_scheduler
        if self.kind == "through self":
            scheduler = schedulers.LambdaLR(optimizer, lambda step: 1 - step / self.total)
        elif self.kind == "halved":
            scheduler = schedulers.LinearLR(optimizer, 1, 0, self.total // 2)
        else:
            scheduler = schedulers.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
