"""A small network for a table. Its three sizes come from the fitted blocks."""

import torch
from torch import Tensor, nn

import stagewise


class Network(nn.Module):
    def __init__(self, in_features: int, categories: list[int], out_features: int, width: int, embedding: int) -> None:
        super().__init__()
        self.embeddings = stagewise.Embeddings(categories, embedding)
        self.layers = nn.Sequential(
            nn.Linear(in_features + embedding * len(categories), width),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(width, out_features),
        )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        return self.layers(torch.cat([numbers, self.embeddings(categories)], dim=1))
