"""The models and data that are measured. Each model keeps its own time, so that all loops are timed alike."""

import atexit
import os
import time
from pathlib import Path

import torch
from examples.demo.text import HelpText
from examples.demo.transformer import ByteTransformer
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

WARM_UP = 20


class Timed(nn.Module):
    """Writes its steps a second to the file `speed`, at the last of `steps`."""

    def __init__(self, kind: str, steps: int) -> None:
        super().__init__()
        mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        self.inner = mlp if kind == "mlp" else ByteTransformer(width=96, layers=2, heads=4)
        self.steps, self.calls, self.began = steps, 0, 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        self.calls += 1
        if self.calls in (WARM_UP, self.steps):
            if inputs.is_cuda:
                torch.cuda.synchronize()
            if self.calls == self.steps and os.environ.get("RANK", "0") == "0":
                Path("speed").write_text(str((self.steps - WARM_UP) / (time.perf_counter() - self.began)))
            self.began = time.perf_counter()
        return self.inner(inputs)


def points(count: int = 20_000) -> TensorDataset:
    return TensorDataset(torch.randn(count, 32), torch.randint(10, (count,)))


class SampleFiles(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Opens a file for each sample."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        text = torch.tensor(list(Path(f"samples/{index % 10}/{index}.bin").read_bytes()))
        return text[:-1], text[1:]


class Large(nn.Module):
    def __init__(self, megabytes: int, each: int = 4) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(each << 18) for _ in range(megabytes // each))

    def forward(self, batch: object) -> Tensor:
        return torch.stack([weight.mean() for weight in self.weights]).sum()


def peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class Deep(nn.Module):
    """151 million parameters. At its end, each process that builds it notes how much memory it has added since."""

    def __init__(self, label: str | None = None) -> None:
        super().__init__()
        before, job = peak_memory(), os.environ.get("RANK", "evaluation")
        if label:
            atexit.register(lambda: Path(f"added-{label}-{job}").write_text(str(peak_memory() - before)))
        self.stem, self.head = nn.Linear(32, 2048), nn.Linear(2048, 10)
        self.layers = nn.ModuleList(nn.Linear(2048, 2048) for _ in range(36))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.stem(inputs)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden)


class Endless(Dataset[tuple[Tensor, int]]):
    def __len__(self) -> int:
        return 100_000_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.full((32,), index / 1e8), index % 10


class MaskedText(HelpText):
    """The demo's text, with the share `masked` of each input set to 0."""

    masked = 0.0

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = super().__getitem__(index)
        return inputs * (torch.rand(len(inputs)) >= self.masked), targets
