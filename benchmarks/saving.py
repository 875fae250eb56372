"""How long training stands still for a checkpoint of 1 GiB. Each background write ends before the next turn."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from torch.distributed.checkpoint import async_save

from benchmarks.measuring import DEVICE, Row, interleaved, plan_of, ratio_row, runner_for, seconds
from stagewise.training.runner import StageRunner

MEGABYTES = 344  # a third of it all, beside AdamW's two moments


class Stock(pl.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Race(StageRunner):
    def before_end(self) -> None:
        trainer = pl.Trainer(max_steps=1, accelerator=DEVICE, devices=1, barebones=True)
        trainer.fit(Stock(copy.deepcopy(self.module.model)), [0])
        state = {"model": self.module.state_dict(), "optimizer": self.trainer.optimizers[0].state_dict()["state"]}
        tensors = [
            *state["model"].values(),
            *(value for moments in state["optimizer"].values() for value in moments.values()),
        ]
        buffers = [torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in tensors]

        def lightning(plugin: Any) -> float:
            trainer.strategy.checkpoint_io = plugin
            trainer.lightning_module.to(DEVICE)
            blocked = seconds(lambda: trainer.save_checkpoint("stock.ckpt"))
            plugin.teardown()
            os.sync()
            return blocked

        def distributed() -> float:
            futures = []
            blocked = seconds(lambda: futures.append(async_save(state, checkpoint_id="distributed", no_dist=True)))
            futures[0].result()
            return blocked

        def ours() -> float:
            blocked = seconds(lambda: self.checkpointer.save(wait=False))
            self.checkpointer.writes.settle(wait=True)
            return blocked

        self.first = ours()
        contestants = {
            "ours": ours,
            "a copy into kept buffers": lambda: seconds(lambda: list(map(torch.Tensor.copy_, buffers, tensors))),
            "Lightning's default": lambda: lightning(pl.plugins.TorchCheckpointIO()),
            "Lightning's `AsyncCheckpointIO`": lambda: lightning(pl.plugins.AsyncCheckpointIO()),
            "`async_save`": distributed,
        }
        self.results = interleaved(contestants, 5)


def rows() -> Iterator[Row]:
    # The peers allocate their copy anew each time, and malloc recycles only blocks of up to 32 MiB.
    yield from _rows(each=43)
    yield from _rows(each=4)


def _rows(each: int) -> Iterator[Row]:
    config = {
        "model": {"_target_": "benchmarks.subjects.Large", "megabytes": MEGABYTES, "each": each},
        "data": "benchmarks.subjects.points",
        "loader": {"batch_size": 1},
        "optimizer": "torch.optim.AdamW",
        "resources": {"gpus": int(DEVICE == "cuda")},
        "stages": [{"name": "a", "steps": 1}],
    }
    (stage,) = plan_of(config).stages
    race = runner_for(stage, Race)
    race.train()
    ours, what = race.results.pop("ours"), f"Training blocked for a 1 GiB checkpoint of {each} MiB tensors"
    for name, theirs in race.results.items():
        target = "≤ 1.5" if "copy" in name else "≤ 0.333"
        yield ratio_row(what, name, ours, theirs, "s", "" if "async_save" in name else target)
        what = ""
    yield "A job's first save, which makes the buffers", "", "", f"{race.first:.3g} s", ""
