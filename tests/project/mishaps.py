"""Data with bad samples in it, and models that it hurts."""

import torch
from torch import nn
from torch.utils import data

from toys import Points


class Numbers(data.Dataset):
    """Each sample is its own index."""

    def __init__(self, split="training", count=10):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor(float(index))


class NumberStream(data.IterableDataset):
    def __init__(self, split="training", count=10):
        self.count = count

    def __iter__(self):
        return (torch.tensor(float(index)) for index in range(self.count))


class Curve(Numbers):
    """With `toys.Echo` and one sample in a step, these are the losses."""

    def __init__(self, values, split="training"):
        self.values = [float(value) for value in values]
        self.count = len(values)

    def __getitem__(self, index):
        return torch.tensor(self.values[index])


class Spoiled(Points):
    """The `bad` samples are multiplied by `factor`."""

    def __init__(self, split="training", bad=(), factor="nan", count=400):
        super().__init__(split, count if split == "training" else None)
        if split == "training":
            self.inputs[list(bad)] *= float(factor)


class SpoiledStream(data.IterableDataset):
    def __init__(self, split="training", bad=(), factor="nan"):
        self.points = Spoiled(split, bad, factor)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class Unbounded(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))


class BadGradient(nn.Module):
    """At a sample of zero, its loss is finite and its gradient is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return (self.weight * batch).abs().sqrt().mean()
