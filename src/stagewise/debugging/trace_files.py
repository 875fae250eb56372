"""Keeps the trace of each step of a trial in files, and stops the trial where it is to restart."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from stagewise.data.loading.training_data import TrainingData
from stagewise.data.splits import worker_count
from stagewise.training.checks.traces import StepTrace, Tracer
from stagewise.training.lightning.internals import is_accumulating


class TrialStep(StepTrace):
    """With how it was loaded, which the next trials vary."""

    batch_size: int
    micro_batch_size: int
    workers: int


class FileTracer(Tracer):
    """Writes each step of each process into `folder`, and asks for a stop after each step in `stops`."""

    def __init__(self, folder: str, stops: Sequence[int]) -> None:
        super().__init__(thorough=True)
        self.folder = Path(folder)
        self.stops = stops
        self.step = 0  # counts from the stage's start, and from 1

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step = state_dict["step"]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.trace.batches:
            self.step += 1
            if self.step in self.stops:
                signal.raise_signal(signal.SIGTERM)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if is_accumulating(trainer):
            return
        data = trainer.train_dataloader
        assert isinstance(data, TrainingData)
        step = TrialStep(
            **dict(self.take()),
            batch_size=data.layout.batch_size,
            micro_batch_size=data.layout.micro_batch_size,
            workers=worker_count(data.settings, data.source),
        )
        file = self.folder / f"{self.step:08d}" / f"{trainer.global_rank:04d}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(step.model_dump_json(), encoding="utf-8")


def read_traces(folder: Path) -> list[list[TrialStep]]:
    """For each step, what each process has recorded when it last trained it."""
    steps = sorted(folder.iterdir()) if folder.exists() else []
    return [[TrialStep.model_validate_json(file.read_bytes()) for file in sorted(step.iterdir())] for step in steps]
