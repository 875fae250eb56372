"""A problem so small that a hand-written loop gives every score of a search, and self-training in rounds."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import stagewise


def line(split, slope=3.0):
    inputs = torch.linspace(-1, 1, 8)[:, None] * {"training": 1.0, "validation": 0.9, "test": 0.8}[split]
    return TensorDataset(inputs, slope * inputs)


class Scale(nn.Module):
    def __init__(self, start=0.0, spread=0.0, is_broken=False):
        super().__init__()
        self.weight = nn.Parameter(start + spread * torch.randn(()))
        self.is_broken = is_broken

    def forward(self, inputs):
        if self.is_broken and not Path("/proc/self/cwd/mended").exists():  # by that way it is no data
            raise ValueError("this variant has a bug")
        return self.weight * inputs


def label(out, model, shift, earlier=None):
    """Writes the slope that a model has learnt, plus `shift`, after those of the earlier rounds."""
    slopes = json.loads(Path(earlier, "slopes.json").read_text()) if earlier else []
    (out / "slopes.json").write_text(json.dumps([*slopes, stagewise.load(model).weight.item() + shift]))


def labelled(split, folder):
    return line(split, json.loads(Path(folder, "slopes.json").read_text())[-1])


def table(out, variants):
    entries = json.loads(Path(variants, "variants.json").read_text())
    for entry in entries:
        entry["has_model"] = Path(variants, entry["name"], "model.safetensors").exists()
    (out / "table.json").write_text(json.dumps(entries))
