"""Objectives: losses that call the model themselves."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional


def denoise(model, batch, noise=0.5):
    inputs, targets = batch
    logits = model(inputs + noise * torch.randn_like(inputs))
    return functional.cross_entropy(logits, targets)


class Calibrated(nn.Module):
    """Calls the model twice, and has a parameter of its own."""

    def __init__(self, weight=0.5, teacher=None):
        super().__init__()
        self.weight, self.teacher = weight, teacher
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        inputs, targets = batch
        logits = model(inputs)
        gap = (model(-inputs) + (self.teacher or model)(inputs)).square().mean()
        return {
            "loss": functional.cross_entropy(logits / self.temperature, targets) + self.weight * gap,
            "gap": gap,
            "logits": logits,
        }


def over_positives(model, batch):
    inputs, targets = batch
    is_counted = targets > 0
    losses = functional.cross_entropy(model(inputs), targets, reduction="none") * is_counted
    return {"loss": losses.sum() / is_counted.sum().clamp(min=1), "loss_count": is_counted.sum()}


def without_loss(model, batch):
    return {"logits": model(batch[0])}


class TwoTowers(nn.Module):
    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Dropout(dropout))
        self.right = nn.Linear(2, 6)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return {"left": self.left(inputs[:, :2]), "right": self.right(inputs[:, 2:]), "scale": self.scale.exp()}


class Contrastive(nn.Module):
    """Each sample's own pair is to score highest, among all those of another class."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, classes):
        scores = output["scale"] * output["left"] @ output["right"].T / self.temperature
        is_alike = (classes[:, None] == classes).fill_diagonal_(False)
        return functional.cross_entropy(
            scores.masked_fill(is_alike, -1e4), torch.arange(len(scores), device=scores.device)
        )


class Rescale(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.model.scale.data += 1
