"""Everything that one process of a stage logs, from the trainer's logger to the files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch.optim import Optimizer

from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.training.lightning.internals import gradient_scale
from stagewise.training.logs.metrics_logger import Curves, MetricsLogger, MetricsWriter
from stagewise.training.logs.progress_reports import Moment, Usage
from stagewise.training.logs.user_loggers import UserLoggers, build_loggers, closing_loggers
from stagewise.training.parallel.sharded_tensors import total_norm


class StageLogs:
    """Every rank collects rows and builds the user's loggers. Only rank 0 writes."""

    def __init__(
        self, folder: StageFolder, user_loggers: list[Logger], writer: MetricsWriter | None, clock: Callable[[], float]
    ) -> None:
        self.logger = MetricsLogger(folder)
        self.user_loggers = user_loggers
        self.writer = writer
        self.clock = clock

    @classmethod
    def open(
        cls,
        folder: StageFolder,
        stage: Stage,
        step: int,
        curves: Curves | None,
        clock: Callable[[], float],
    ) -> Self:
        """Build the user's loggers. Only rank 0 has `curves`."""
        user_loggers = build_loggers(folder.store, stage, step)
        writer = MetricsWriter(curves, UserLoggers(folder, stage, user_loggers), step) if curves else None
        return cls(folder, user_loggers, writer, clock)

    @property
    def module_logger(self) -> Logger | None:
        """What a module finds as `self.logger`."""
        return self.user_loggers[0] if self.user_loggers else None

    def begin(self, step: int) -> None:
        if self.writer:
            self.writer.begin(step)

    def log_learning_rates(self, rates: list[float | None]) -> None:
        """`rates` has an entry for each parameter group; None where the optimizer chooses its own."""
        names = ["lr"] if len(rates) == 1 else [f"lr/{number}" for number in range(len(rates))]
        self.logger.log_metrics({name: rate for name, rate in zip(names, rates, strict=True) if rate is not None})

    def log_usage(self, usage: Usage, gradient_norm: float | None, *, has_row: bool) -> None:
        """Log tokens and gradient norm, unless the user logs those names. Speed and memory vary, so get no column."""
        if self.writer:
            self.writer.progress.usage = usage
        for name, value in (("tokens", usage.tokens), ("grad_norm", gradient_norm)):
            if has_row and value is not None:
                self.logger.row.setdefault(name, value)

    def end_step(self, step: int, end: int | None, *, show: bool) -> None:
        """Write all that the step has logged as its row. `show` asks for a progress line now."""
        row = self.logger.take_row()
        if self.writer:
            self.writer.add_row(step, row)
            self.writer.progress.note_step(Moment(step, self.clock()), end, show=show)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Context that, on exit, finishes writing and tells the user's loggers how the job ended."""
        with closing_loggers(self.user_loggers):
            try:
                yield
            finally:
                if self.writer:
                    self.writer.close()


class GradientNorm(Callback):
    """Measures the gradient norm. If a step has several optimizer steps, it keeps the norm before the last."""

    def __init__(self, is_due: Callable[[], bool]) -> None:
        self.is_due = is_due
        self.value: float | None = None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.is_due():
            gradients = [parameter.grad for parameter in pl_module.parameters() if parameter.grad is not None]
            dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
            self.value = float(total_norm(dense)) / gradient_scale(trainer, optimizer)

    def take(self) -> float | None:
        value, self.value = self.value, None
        return value
