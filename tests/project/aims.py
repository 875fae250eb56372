"""Objectives: losses that call the model themselves."""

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
