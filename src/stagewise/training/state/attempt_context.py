"""The objects of one attempt at a stage that saving, restoring and the checks share."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule

from stagewise.checkpoints.stage_entry import Conditions, ProcessState
from stagewise.config.schema.value_types import GradientSum
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.training.lightning.fit_loop import StageLoop
from stagewise.training.lightning.stage_trainer import StageTrainer
from stagewise.training.model.train_module import TrainModule, train_module
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.start_point import StartPoint


@dataclass(frozen=True)
class AttemptContext:
    folder: StageFolder
    stage: Stage
    start_point: StartPoint
    process_group: ProcessGroup
    module: LightningModule
    trainer: StageTrainer
    loop: StageLoop
    gradient_sum: GradientSum

    @property
    def train_module(self) -> TrainModule:
        return train_module(self.module)

    @property
    def saved_for_process(self) -> ProcessState:
        return self.start_point.saved.state_of_rank(self.process_group.rank)

    @property
    def initializes_weights(self) -> bool:
        """Whether `average`, `init` or `zero` changes weights at this stage's start."""
        settings = self.stage.settings
        return bool(settings.average or settings.init or settings.zero)

    def conditions(self) -> Conditions:
        conditions = Conditions(
            torch=str(torch.__version__),
            device=self.process_group.accelerator,
            processes=self.process_group.size,
            threads=torch.get_num_threads(),
            micro_batch_size=self.loop.data.unramped_layout.micro_batch_size,
            compile=self.stage.settings.trainer.compile,
        )
        if gpu := self.process_group.gpu_model():
            conditions["gpu"] = gpu
        return conditions

    def changed_conditions(self) -> dict[str, tuple[Any, Any]]:
        """On a resume, return the changed conditions that affect rounding, each with its old and new value."""
        saved = self.start_point.saved
        before: dict[str, Any] = dict(saved.conditions)
        now: dict[str, Any] = dict(self.conditions())
        if saved.matches_single_process() and (self.process_group.size == 1 or self.gradient_sum == "ordered"):
            del now["processes"]
        elif before["processes"] == now["processes"]:
            before["gradient_sum"], now["gradient_sum"] = saved.gradient_sum, self.gradient_sum
        return {key: (before[key], now[key]) for key in now if key in before and before[key] != now[key]}
