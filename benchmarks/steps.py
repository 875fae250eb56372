"""Steps a second."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from benchmarks import by_hand
from benchmarks.measuring import BIN, CHECKOUT, DEVICE, Row, interleaved, plan_of, ratio_row, run, runner_for
from benchmarks.subjects import Timed, points
from stagewise.job_context import JobContext
from stagewise.launch.training_job import train_stage
from stagewise.store.folders import Store
from stagewise.store.plans import save_plan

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


def _transformer(**sections: Any) -> dict[str, Any]:
    data = {"_target_": "examples.demo.text.HelpText", "context": by_hand.CONTEXT}
    defaults = {"data": data, "loader": {"batch_size": by_hand.BATCH_SIZE}, "trainer": {"gradient_clip_val": 1}}
    return _config("transformer", TRANSFORMER_STEPS, **defaults, **sections)


def _here(config: dict[str, Any]) -> None:
    (stage,) = plan_of(config).stages
    runner_for(stage).train()


def _on_two() -> None:
    os.environ["PYTHONPATH"] = str(CHECKOUT)
    plan = plan_of(_transformer(resources={"gpus": 2} if torch.cuda.device_count() >= 2 else {"processes": 2}))
    store, stage = Store(), plan.stages[0]
    job = JobContext(
        store, stage, store.folder(stage.fingerprint).checkpoint, plan_file=save_plan(store, plan), threads=2
    )
    with Path("log").open("w") as log, redirect_stderr(log):
        if train_stage(job):
            raise RuntimeError(Path("log").read_text())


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
    speeds = _race(lambda: _here(_transformer()), lambda: by_hand.train(TRANSFORMER_STEPS, DEVICE), 25)
    yield ratio_row("Steps a second, the demo's transformer", "a hand-written loop", *speeds, "steps/s", "≥ 0.95")
    two = (BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "benchmarks.by_hand")
    speeds = _race(_on_two, lambda: run(*two, TRANSFORMER_STEPS), 11)
    yield ratio_row("The same on 2 processes", "a hand-written DDP loop", *speeds, "steps/s", "≥ 0.95")
