"""An autoencoder for frames, and a transformer that denoises the next latent frame."""

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH = 4


class Autoencoder(nn.Module):
    """A frame to one token for each patch, and back."""

    def __init__(self, cfg) -> None:
        super().__init__()
        width, latent = cfg.codec_width, cfg.latent
        self.encoder = nn.Sequential(nn.Conv2d(3, width, PATCH, PATCH), nn.GELU(), nn.Conv2d(width, latent, 1))
        self.norm = nn.BatchNorm2d(latent, affine=False)  # so that latents have the scale of the noise
        self.decoder = nn.Sequential(
            nn.Conv2d(latent, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, 3 * PATCH**2, 1), nn.PixelShuffle(PATCH)
        )

    def encode(self, frames: Tensor) -> Tensor:
        return self.norm(self.encoder(2 * frames - 1)).flatten(2).transpose(1, 2)

    def decode(self, tokens: Tensor) -> Tensor:
        side = round(tokens.shape[1] ** 0.5)
        return self.decoder(tokens.transpose(1, 2).unflatten(2, (side, side))) / 2 + 0.5


class Layer(nn.Module):
    """Attention and an MLP behind adaptive layer norms. Chunks 2 and 5 of the modulation are their gates."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.query, self.key_value, self.merge = (nn.Linear(width, n * width) for n in (1, 2, 1))
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, tokens: Tensor, condition: Tensor, others: Tensor | None = None) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, dim=-1)
        normed = functional.layer_norm(tokens, tokens.shape[-1:]) * (1 + scale) + shift
        parts = self.query(normed), *self.key_value(normed if others is None else others).chunk(2, dim=-1)
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        tokens = tokens + gate * self.merge(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        normed = functional.layer_norm(tokens, tokens.shape[-1:]) * (1 + mlp_scale) + mlp_shift
        return tokens + mlp_gate * self.mlp(normed)


class Memory(nn.Module):
    """Attention over earlier frames, each with its pose relative to the frame to predict."""

    def __init__(self, cfg) -> None:
        super().__init__()
        self.embed = nn.Linear(cfg.latent, cfg.width)
        self.pose = nn.Sequential(nn.Linear(4, cfg.width), nn.GELU(), nn.Linear(cfg.width, cfg.width))
        self.layer = Layer(cfg.width, cfg.heads)
        # Queries and keys start alike, so that a patch first looks at the same patch of each earlier frame.
        with torch.no_grad():
            self.layer.query.weight.mul_(2)
            self.layer.key_value.weight[: cfg.width] = self.layer.query.weight

    def forward(self, tokens: Tensor, condition: Tensor, frames: Tensor, poses: Tensor, positions: Tensor) -> Tensor:
        others = self.embed(frames) + self.pose(poses)[:, :, None] + positions
        return self.layer(tokens, condition, others.flatten(1, 2))


class Block(nn.Module):
    def __init__(self, cfg) -> None:
        super().__init__()
        self.layer = Layer(cfg.width, cfg.heads)
        self.memory = Memory(cfg) if cfg.memory else None


class Denoiser(nn.Module):
    def __init__(self, cfg) -> None:
        super().__init__()
        width = cfg.width
        self.embed = nn.Linear((1 + cfg.context) * cfg.latent, width)
        self.positions = nn.Parameter(torch.randn((cfg.size // PATCH) ** 2, width))
        self.action = nn.Embedding(4, width)
        self.condition = nn.Sequential(nn.Linear(1 + 4 * cfg.context, width), nn.GELU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.depth))
        self.head = nn.Linear(width, cfg.latent)
        self.context = cfg.context

    def forward(self, noisy: Tensor, noise_level: Tensor, earlier: Tensor, poses: Tensor, action: Tensor) -> Tensor:
        """The clean latent frame. `earlier` and `poses` hold the recent frames, and then the remembered ones."""
        recent, remembered = earlier[:, : self.context], earlier[:, self.context :]
        tokens = self.embed(torch.cat([noisy, *recent.unbind(1)], dim=-1)) + self.positions
        condition = self.condition(torch.cat([noise_level[:, None], poses[:, : self.context].flatten(1)], dim=1))
        condition = functional.silu(condition + self.action(action))
        for block in self.blocks:
            tokens = block.layer(tokens, condition)
            if block.memory is not None:
                tokens = block.memory(tokens, condition, remembered, poses[:, self.context :], self.positions)
        return self.head(tokens)
