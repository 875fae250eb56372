"""What is trained, as Lightning modules that each take one `cfg`."""

import torch
from lightning.pytorch import LightningModule
from networks import Autoencoder, Denoiser
from torch import Tensor
from torch.nn import functional

Batch = dict[str, Tensor]


def psnr(frames: Tensor, truth: Tensor) -> Tensor:
    """The mean over frames, in dB."""
    return -10 * ((frames.clamp(0, 1) - truth) ** 2).flatten(1).mean(1).log10().mean()


def relative(poses: Tensor) -> Tensor:
    """Each earlier pose as seen from the first one, which is that of the frame to predict."""
    x, y, angle = (poses[:, 1:] - poses[:, :1]).unbind(-1)
    cos, sin = poses[:, :1, 2].cos(), poses[:, :1, 2].sin()
    return torch.stack([4 * (x * cos + y * sin), 4 * (y * cos - x * sin), 4 * angle.sin(), 4 - 4 * angle.cos()], dim=-1)


class Algorithm(LightningModule):
    def __init__(self, cfg) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.cfg = cfg
        self.autoencoder = Autoencoder(cfg)

    def predict(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("val_psnr", psnr(self.predict(batch), batch["frames"][:, 0]))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("psnr", psnr(self.predict(batch), batch["frames"][:, 0]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.cfg.lr, betas=(0.9, 0.99))
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / self.cfg.warmup))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


class Compression(Algorithm):
    def predict(self, batch: Batch) -> Tensor:
        return self.autoencoder.decode(self.autoencoder.encode(batch["frames"][:, 0]))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        frames = batch["frames"].flatten(0, 1)
        latents = self.autoencoder.encode(frames)
        loss = functional.mse_loss(self.autoencoder.decode(latents + 0.05 * torch.randn_like(latents)), frames)
        self.log("frame_loss", loss)
        return loss


class WorldModel(Algorithm):
    def __init__(self, cfg) -> None:
        super().__init__(cfg)
        self.denoiser = Denoiser(cfg)

    @torch.no_grad()
    def _latents(self, batch: Batch) -> Tensor:
        return self.autoencoder.encode(batch["frames"].flatten(0, 1)).unflatten(0, batch["frames"].shape[:2])

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        latents = self._latents(batch)
        clean, level = latents[:, 0], torch.rand(len(latents), device=self.device) ** 0.3  # mostly high noise
        noisy = torch.lerp(clean, torch.randn_like(clean), level[:, None, None])
        guess = self.denoiser(noisy, level, latents[:, 1:], relative(batch["poses"]), batch["action"])
        loss = functional.mse_loss(guess, clean)
        self.log("latent_loss", loss)
        return loss

    def predict(self, batch: Batch) -> Tensor:
        """From pure noise to the next frame, in even steps."""
        earlier, poses = self._latents(batch)[:, 1:], relative(batch["poses"])
        latent = torch.randn_like(earlier[:, 0])
        for left in range(self.cfg.sampling_steps, 0, -1):
            level = torch.full((len(latent),), left / self.cfg.sampling_steps, device=self.device)
            latent = torch.lerp(latent, self.denoiser(latent, level, earlier, poses, batch["action"]), 1 / left)
        return self.autoencoder.decode(latent)
