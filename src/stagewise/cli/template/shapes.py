"""An ordinary PyTorch dataset: noisy pictures of a box, a plus or a cross."""

import torch
from torch.utils.data import Dataset

SAMPLES = {"training": range(4000), "validation": range(4000, 4500), "test": range(4500, 5000)}

BOX = torch.ones(5, 5)
BOX[1:4, 1:4] = 0
PLUS = torch.zeros(5, 5)
PLUS[2, :] = PLUS[:, 2] = 1
CROSS = torch.maximum(torch.eye(5), torch.eye(5).flip(0))


class Shapes(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, split: str, size: int, noise: float = 0.3) -> None:
        self.samples, self.size, self.noise = SAMPLES[split], size, noise

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        generator = torch.Generator().manual_seed(self.samples[index])
        image = self.noise * torch.randn(1, self.size, self.size, generator=generator)
        top, left = torch.randint(self.size - 4, (2,), generator=generator).tolist()
        label = index % 3
        image[0, top : top + 5, left : left + 5] += (BOX, PLUS, CROSS)[label]
        return image, label
