"""Steps a second."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from benchmarks import by_hand
from benchmarks.measuring import DEVICE, Row, interleaved, plan_of, ratio_row, runner_for
from benchmarks.subjects import Timed, points

MLP_STEPS, TRANSFORMER_STEPS = 1000, 80
_seeds = itertools.count()


def _config(kind: str, steps: int, **sections: Any) -> dict[str, Any]:
    return {
        "seed": next(_seeds),
        "model": {"_target_": "benchmarks.subjects.Timed", "kind": kind, "steps": steps},
        "loss": "torch.nn.CrossEntropyLoss",
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-3},
        "resources": {"gpus": int(DEVICE == "cuda")},
        "stages": [{"name": "a", "steps": steps}],
        **sections,
    }


def transformer(steps: int, passes: int = 1) -> dict[str, Any]:
    """`passes` is the number of micro-batches that each process takes in a step."""
    data = {"_target_": "examples.demo.text.HelpText", "context": by_hand.CONTEXT}
    defaults = {"data": data, "loader": {"batch_size": by_hand.BATCH_SIZE}, "trainer": {"gradient_clip_val": 1}}
    return _config("transformer", steps * passes, **defaults, stages=[{"name": "a", "steps": steps}])


def _here(config: dict[str, Any]) -> None:
    (stage,) = plan_of(config).stages
    runner_for(stage).train()


class Stock(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Timed("mlp", MLP_STEPS)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def _stock() -> None:
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_steps=MLP_STEPS, logger=pl.loggers.CSVLogger("."), accelerator=DEVICE, devices=1, **quiet)
    trainer.fit(Stock(), torch.utils.data.DataLoader(points(), 32, shuffle=True))


def _race(ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> list[list[float]]:
    def speed(train: Callable[[], Any]) -> float:
        Path("speed").unlink(missing_ok=True)
        train()
        return float(Path("speed").read_text())

    return list(interleaved({"ours": lambda: speed(ours), "theirs": lambda: speed(theirs)}, rounds).values())


def rows() -> Iterator[Row]:
    mlp = {"data": "benchmarks.subjects.points", "loader": {"batch_size": 32}}
    speeds = _race(lambda: _here(_config("mlp", MLP_STEPS, **mlp)), _stock, 15)
    yield ratio_row("Steps a second, a small MLP", "stock Lightning", *speeds, "steps/s", "≥ 1.0")
    speeds = _race(lambda: _here(transformer(TRANSFORMER_STEPS)), lambda: by_hand.train(TRANSFORMER_STEPS, DEVICE), 25)
    what = "Steps a second, the demo's transformer"
    yield ratio_row(what, "a hand-written loop", *speeds, "steps/s", "≥ 0.97", confidence=True)
