"""Lightning's own callbacks that count on its own loop: each is fitted to a stage's, or refused before any step."""

from lightning.fabric.utilities.throughput import Throughput
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
    ThroughputMonitor,
)
from lightning.pytorch.trainer.states import RunningStage

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.training.lightning.stage_trainer import StageTrainer

_REFUSED: dict[type[Callback], str] = {
    BatchSizeFinder: "lets the hardware choose the batch size, and so the result. Remove it, set loader.batch_size, "
    "and lower loader.micro_batch_size until that fits the device.",
    LearningRateFinder: "trains and rewinds by itself, which a stage cannot resume. Remove it, and try the rates "
    "with a `sweep`.",
    SpikeDetection: "cannot load the state that it saves, so the stage could be neither resumed nor evaluated. "
    "Remove it, and set recovery.spike.",
}


def fit_stock_callbacks(trainer: StageTrainer, stage: Stage) -> None:
    """Call this after the callbacks' `setup`, when the trainer also has those that the module brings."""
    for callback in trainer.callbacks:
        subject = f"{stage.where('callbacks')}: {type(callback).__name__}"
        for kind, problem in _REFUSED.items():
            if isinstance(callback, kind):
                raise StagewiseError(f"{subject} {problem}")
        if isinstance(callback, StochasticWeightAveraging) and stage.settings.select == "best":
            raise StagewiseError(
                f"{subject} makes its average the result, and select: best a checkpoint. Remove either. "
                "To select among averaged weights, use `ema`."
            )
        if isinstance(callback, ModelPruning) and callback._use_lottery_ticket_hypothesis:
            raise StagewiseError(
                f"{subject} would rewind to weights that are in no checkpoint, and that it takes before the stage's "
                "own are loaded. Set use_lottery_ticket_hypothesis: false."
            )
        if isinstance(callback, ThroughputMonitor):  # in its `setup`, the stage had no validation yet
            callback._throughputs.setdefault(
                RunningStage.VALIDATING, Throughput(callback.available_flops, trainer.world_size, **callback.kwargs)
            )
