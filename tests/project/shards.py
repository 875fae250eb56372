"""A stream that can be divided, and a model that writes down which of its samples each step gets."""

import os
from pathlib import Path

import lightning
import torch
from torch.utils import data


class Files(data.IterableDataset):
    """Sample n of file f is 1000 * f + n, with a random fraction. Each read goes into reads/<pid>."""

    def __init__(self, sizes=(12,) * 4, files=None):
        self.sizes = list(sizes)
        self.files = list(range(len(sizes))) if files is None else files

    def shard(self, num_shards, index):
        return type(self)(self.sizes, self.files[index::num_shards])

    def numbers(self):
        return [1000 * file + number for file in self.files for number in range(self.sizes[file])]

    def read(self, number):
        Path("reads").mkdir(exist_ok=True)
        with Path(f"reads/{os.getpid()}").open("a") as file:
            print(number, file=file)
        return torch.tensor(number, dtype=torch.float64) + torch.rand(()) / 2

    def __iter__(self):
        return map(self.read, self.numbers())


class SeekableFiles(Files):
    position = 0

    def __iter__(self):
        for number in self.numbers()[self.position :]:
            self.position += 1
            yield self.read(number)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Witness(lightning.LightningModule):
    """Writes steps/<rank>, with a line for each sample: its step, and its value."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, _):
        Path("steps").mkdir(exist_ok=True)
        with Path(f"steps/{self.global_rank}").open("a") as file:
            file.writelines(f"{self.global_step} {value}\n" for value in batch.tolist())
        return (self.weight - batch.mean().float()).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Sentences(data.Dataset):
    """Sample n has n % 5 + 1 tokens, padded to 6."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"input_ids": torch.full((6,), index % 3), "attention_mask": torch.arange(6) <= index % 5}


class Bag(torch.nn.Module):
    """The gradient of its loss is (3, 4, 0) in any step."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))

    def forward(self, input_ids, attention_mask):
        return self.weight @ torch.tensor([3.0, 4.0, 0.0])
