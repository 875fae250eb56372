"""Draws frames.png from both finished runs: the first test worlds, as they come."""

from pathlib import Path

import torch
import yaml
from algorithms import WorldModel
from matplotlib import pyplot
from omegaconf import OmegaConf
from torch.utils.data import default_collate
from worlds import Walks

RUNS = {"base": Path("results/no-memory/walking"), "memory": Path("results/world-model/walking")}
WORLDS = 10

settings = yaml.safe_load((RUNS["memory"] / "config.yaml").read_text())["data"]
walks = Walks(OmegaConf.merge(settings["cfg"], settings["splits"]["test"]["cfg"]), "test")
batch = default_collate([walks[index] for index in range(WORLDS)])
rows = {"frame before": batch["frames"][:, walks.context], "truth": batch["frames"][:, 0]}
for name, folder in RUNS.items():
    model = WorldModel.load_from_checkpoint(folder / "checkpoint.ckpt", map_location="cpu", weights_only=True).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        rows[name] = model.predict(batch).clamp(0, 1)

figure, axes = pyplot.subplots(len(rows), WORLDS, figsize=(10, 4), layout="constrained")
for row, (name, frames) in zip(axes, rows.items(), strict=True):
    row[0].set_ylabel(name, rotation=0, ha="right", va="center")
    for axis, frame in zip(row, frames, strict=True):
        axis.imshow(frame.permute(1, 2, 0))
        axis.set(xticks=[], yticks=[], frame_on=False)
figure.savefig("frames.png", dpi=90)
