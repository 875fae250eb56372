"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from its four idx files."""

import gzip
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset


def _read(file: Path, header: int) -> Tensor:
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing. Install dataset-fashion-mnist, or set data.folder.")
    return torch.frombuffer(bytearray(gzip.decompress(file.read_bytes())), dtype=torch.uint8, offset=header)


class FashionMnist(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, split: str, folder: str, size: int, flip: bool) -> None:
        part = "t10k" if split == "test" else "train"
        images = _read(Path(folder, f"{part}-images-idx3-ubyte.gz"), 16).view(-1, 1, 28, 28) / 255
        self.images = functional.interpolate(images, size, mode="bilinear", antialias=True) if size != 28 else images
        self.labels = _read(Path(folder, f"{part}-labels-idx1-ubyte.gz"), 8).long()
        self.flip = flip

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        return image.flip(-1) if self.flip and torch.rand(()) < 0.5 else image, self.labels[index]
