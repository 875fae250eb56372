"""A small causal transformer over bytes."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def rotate(vectors: Tensor) -> Tensor:
    """Rotary positions have no weights, so the context can grow from stage to stage."""
    length, size = vectors.shape[-2:]
    speeds = 1000 ** -torch.linspace(0, 1, size // 2, device=vectors.device)
    angles = torch.arange(length, device=vectors.device)[:, None] * speeds
    cos, sin = angles.cos().to(vectors.dtype), angles.sin().to(vectors.dtype)
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, states: Tensor) -> Tensor:
        query, key, value = self.attend(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        states = states + self.merge(mixed.transpose(1, 2).flatten(2))
        fed: Tensor = self.feed(states)
        return states + fed


class ByteTransformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        """Logits of the shape (batch, 256, position), as CrossEntropyLoss takes them."""
        logits: Tensor = self.head(self.blocks(self.embed(text)))
        return logits.transpose(1, 2)
