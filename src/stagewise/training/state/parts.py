"""The parts of a stage's state. Each saves itself into a checkpoint, and restores itself from one."""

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
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.start_point import StartPoint

Fields = dict[str, Any]
"""Some of the fields of a `StageEntry` or a `ProcessState`, by name."""


@dataclass(frozen=True)
class StateContext:
    """What all parts may look at."""

    folder: StageFolder
    stage: Stage
    start_point: StartPoint
    process_group: ProcessGroup
    module: LightningModule
    trainer: StageTrainer
    loop: StageLoop
    gradient_sum: GradientSum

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
            micro_batch_size=self.loop.data.layout.micro_batch_size,
            compile=self.stage.settings.trainer.compile,
        )
        if gpu := self.process_group.gpu_model():
            conditions["gpu"] = gpu
        return conditions

    def changed_conditions(self) -> dict[str, tuple[Any, Any]]:
        """On a resume, what changes the bits from here on: each with its value in the checkpoint, and now."""
        saved = self.start_point.saved
        before: dict[str, Any] = dict(saved.conditions)
        now: dict[str, Any] = dict(self.conditions())
        if saved.has_bits_of_one_process() and (self.process_group.size == 1 or self.gradient_sum == "ordered"):
            del now["processes"]
        elif before["processes"] == now["processes"]:
            before["gradient_sum"], now["gradient_sum"] = saved.sum_in_use(), self.gradient_sum
        return {key: (before[key], now[key]) for key in now if key in before and before[key] != now[key]}


class StatePart:
    """The methods stand in the order in which a stage calls them, on every process. A part has those that it needs.

    What there is to restore depends on the start point: all of it on a resume, and less or nothing in a new stage.
    """

    def __init__(self, context: StateContext) -> None:
        self.context = context

    def restore_after_setup(self) -> None:
        """Lightning has called `setup`. Neither loaders nor optimizers exist yet."""

    def restore_after_optimizers(self) -> None:
        """Loaders and optimizers are built. The hooks that start training are next."""

    def note_start(self) -> None:
        """Those hooks have run. Look at what they have done, before anything is restored over it."""

    def restore_after_start(self) -> None:
        """Undo what those hooks have reset, as they ran only once in a stage that was never interrupted."""

    def save_for_process(self) -> Fields:
        """This part's fields of the `ProcessState`, before any `on_save_checkpoint` hook has run."""
        return {}

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        """This part's fields of the `StageEntry`. `checkpoint` is all that Lightning saves."""
        return {}
