"""Datasets whose samples say where they come from, and a model that writes down what each step gets."""

import json
import random
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils import data

import stagewise


class Indexed(data.Dataset):
    """Sample n is [base + n, the attribute `level`]."""

    def __init__(self, base, size, level=0.0):
        self.base, self.size, self.level = base, size, level

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([self.base + index, self.level], dtype=torch.float64)


class Plain(data.IterableDataset):
    """The same samples as a stream without a state. A shard has every n-th."""

    def __init__(self, base, size, level=0.0, first=0, stride=1):
        self.base, self.size, self.level, self.first, self.stride = base, size, level, first, stride

    def shard(self, num_shards, index):
        return type(self)(self.base, self.size, self.level, index, num_shards)

    def numbers(self):
        return list(range(self.base + self.first, self.base + self.size, self.stride))

    def __iter__(self):
        for number in self.numbers():
            yield torch.tensor([number, self.level], dtype=torch.float64)


class Seekable(Plain):
    """Counts its reads in the file `reads`."""

    position = 0

    def __iter__(self):
        for number in self.numbers()[self.position :]:
            self.position += 1
            with Path("reads").open("a") as file:
                print(number, file=file)
            yield torch.tensor([number, self.level], dtype=torch.float64)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Forgetful(Plain):
    """Its state restores nothing."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Shuffling(Plain):
    """Shuffles each pass with the global generator, as soon as it is opened, and then within a buffer."""

    def __iter__(self):
        return self.buffered(random.sample(self.numbers(), len(self.numbers())))

    def buffered(self, numbers):
        while numbers:
            yield torch.tensor([numbers.pop(random.randrange(min(5, len(numbers)))), self.level], dtype=torch.float64)


class Chunks(data.IterableDataset):
    """Each sample is the sum of the next `length` numbers, so that attribute decides where later samples begin."""

    def __init__(self, length=1):
        self.length = length

    def __iter__(self):
        start = 0
        while start < 200:
            start += (length := self.length)
            yield torch.tensor([start - length, length], dtype=torch.float64)


def made_by_a_function(kind, share):
    members = {"a": globals()[kind](1000, 200), "b": globals()[kind](2000, 200)}
    return stagewise.Mix(members, {"a": share, "b": 1 - share})


class Witness(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (self.weight - batch[:, 0].float() / 1000).square().mean()


def seen():
    """For each step, its samples. A step that was trained again counts once."""
    steps = {}
    for file in sorted(Path("seen").iterdir()):
        steps.setdefault(int(file.name[:6]), []).extend(json.loads(file.read_text()))
    return [steps[step] for step in sorted(steps)]


def numbers():
    return [[int(number) for number, _ in step] for step in seen()]


class Record(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        micro = trainer.global_rank + trainer.world_size * (index % trainer.accumulate_grad_batches)
        Path("seen").mkdir(exist_ok=True)
        Path(f"seen/{trainer.global_step:06d}-{micro:03d}").write_text(json.dumps(batch.tolist()))
