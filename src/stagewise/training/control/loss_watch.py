"""Finds the first loss that is not finite or far above the recent ones, and weights that are not finite."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parameter import is_lazy

from stagewise.config.schema.sections import Recovery
from stagewise.data.position import DataPosition
from stagewise.errors import Diverged, some_of
from stagewise.plan.rollbacks import is_alarm
from stagewise.training.lightning.internals import is_accumulating
from stagewise.training.parallel.process_group import ProcessGroup

# A gradient scaler skips a step that overflows. So many in a row mean that no scale will help.
_TOLERATED_WITH_SCALER = 100
_STATISTICS = ("running_mean", "running_var")
REMEDY = (
    "The last checkpoint is untouched. Check the data, lower the learning rate or set trainer.gradient_clip_val. "
    "`recovery` rolls back and skips such data automatically."
)
# These four affect results, and so must never change.
RECENT_STEPS = 100
_FEWEST_STEPS = 10
_SMALLEST_DEVIATION = 0.01  # relative to the mean, so that a flat curve has no spikes
_SKEWED_DEVIATION = 0.5  # relative too; positive losses that vary more are long-tailed, and judged in log scale


class FiniteLoss:
    """Counts the micro-batches in a row whose loss is NaN or infinite."""

    def __init__(self) -> None:
        # On a GPU these are tensors, so that no step has to wait for the device.
        self.streak: Any = 0
        self.longest: Any = 0

    def add(self, loss: torch.Tensor, trainer: Trainer) -> None:
        if loss.is_cpu and loss.numel() == 1:
            self.streak = 0 if math.isfinite(loss.item()) else self.streak + 1
            self.longest = self.streak
            if self.streak:
                self.check_loss(trainer)
        else:
            self.streak = torch.where(loss.isfinite().all(), 0, self.streak + 1)
            self.longest = self.streak.clamp(min=self.longest)

    def check_loss(self, trainer: Trainer) -> None:
        """Raise if the loss has not been finite. On a GPU, this waits for the device."""
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        tolerated = _TOLERATED_WITH_SCALER * trainer.accumulate_grad_batches if has_scaler else 0
        if self.longest > tolerated:
            step = trainer.global_step + 1 if is_accumulating(trainer) else trainer.global_step
            when = "at" if isinstance(self.longest, int) else "at or shortly before"
            raise Diverged(f"The loss is not finite (NaN or infinite) {when} step {step}. {REMEDY}")


def count_infinities(module: LightningModule) -> dict[str, int]:
    """Count the infinite values in each parameter and running statistic. A model may start with some, as a mask."""
    statistics = [(name, buffer) for name, buffer in module.named_buffers() if name.endswith(_STATISTICS)]
    return {
        name: _tolerated_count(tensor)
        for name, tensor in (*module.named_parameters(), *statistics)
        if _is_checked(tensor)
    }


def _tolerated_count(tensor: torch.Tensor) -> int:
    if _is_finite(tensor):
        return 0
    if tensor.requires_grad:  # NaN is never intended in a trainable weight
        return int(tensor.isinf().sum())
    return int((~tensor.isfinite()).sum())


def _is_finite(tensor: torch.Tensor) -> bool:
    """A quick test that needs no copy. It can also return False for large finite values."""
    return is_lazy(tensor) or bool(tensor.detach().sum().isfinite())


def count_non_finite(state: Mapping[str, Any]) -> dict[str, int]:
    """Count the non-finite values of each weight that may have any."""
    weights = {name: value for name, value in state.items() if isinstance(value, torch.Tensor) and _is_checked(value)}
    return {name: int((~value.isfinite()).sum()) for name, value in weights.items() if not _is_finite(value)}


def _is_checked(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def weights_problem(counts: Mapping[str, int], infinities: Mapping[str, int], step: int) -> str | None:
    """Return a message if any weight has more non-finite values than `infinities` allows."""
    broken = [name for name, allowed in infinities.items() if counts.get(name, 0) > allowed]
    return f"After step {step}, weights are not finite: {some_of(broken)}." if broken else None


class BadLoss(BaseException):
    """Raised on all processes together. It passes through the user's `except Exception`."""

    def __init__(self, step: int, position: DataPosition, loss: float | None, deviations: float | None) -> None:
        self.step = step
        self.position = position  # before the step
        self.loss = loss
        self.deviations = deviations


def _mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    mean = math.fsum(values) / len(values)
    return mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1)


def deviations_above(loss: float, recent: Sequence[float]) -> float:
    """Return how many standard deviations the loss is above the recent ones; 0 while too few are known."""
    if len(recent) < _FEWEST_STEPS:
        return 0
    mean, deviation = _mean_and_deviation(recent)
    deviation = max(deviation, _SMALLEST_DEVIATION * abs(mean))
    rise = (loss - mean) / deviation if deviation else 0
    if rise > 0 and min(recent) > 0 and deviation > _SKEWED_DEVIATION * mean:
        log_mean, log_deviation = _mean_and_deviation([math.log(value) for value in recent])
        return min(rise, (math.log(loss) - log_mean) / log_deviation)
    return rise


def _is_skipped(trainer: Trainer) -> bool:
    """Whether the step returned None. On several processes, its loss is then a placeholder zero."""
    return bool(getattr(trainer.strategy, "skips_micro_batch", False))


@dataclass
class _Step:
    number: int
    position: DataPosition
    losses: list[torch.Tensor] = field(default_factory=list)  # of this process's micro-batches, on their device


class LossWatch(Callback):
    """Watches the training loss. Without `recovery`, a non-finite loss fails the stage, and others are only recorded.

    On a GPU, losses are read in bulk when the host waits for the device anyway. That finds the same step, only later.
    """

    def __init__(
        self, recovery: Recovery | None, process_group: ProcessGroup, saved: Mapping[str, Any], *, in_order: bool
    ) -> None:
        """`saved` is the result of `dump`, or empty. `in_order` says that losses are already divided by world size."""
        self.recovery = recovery
        self.process_group = process_group
        self.divisor = 1 if in_order else process_group.size
        self.finite_loss = FiniteLoss()
        self.recent: deque[float] = deque(saved.get("recent", ()), maxlen=RECENT_STEPS)
        self.highest: float = saved.get("highest", 0)
        self.unread: deque[_Step] = deque(maxlen=None if recovery else RECENT_STEPS)
        self.reads_after_step = False

    def begin_step(self, step: int, position: DataPosition, *, waits_anyway: bool) -> None:
        self.unread.append(_Step(step, position))
        self.reads_after_step = self.recovery is not None and (waits_anyway or self.process_group.accelerator == "cpu")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and not (self.process_group.size > 1 and _is_skipped(trainer)):
            self.unread[-1].losses.append(loss.detach() if loss.ndim == 0 else loss.detach().double().mean())
            if self.recovery is None:
                self.finite_loss.add(loss, trainer)
        if self.reads_after_step and not is_accumulating(trainer):
            self.read()

    def read(self) -> None:
        """Check the steps since the last call, and raise BadLoss for the first bad one. All ranks call this."""
        steps = list(self.unread)
        self.unread.clear()
        own = [[float(loss) for loss in step.losses] for step in steps]
        for step, *by_rank in zip(steps, *self.process_group.gather(own), strict=True):
            if losses := [loss for of_rank in by_rank for loss in of_rank]:
                self._judge(step, losses)

    def _judge(self, step: _Step, losses: list[float]) -> None:
        if not all(map(math.isfinite, losses)):
            if self.recovery:
                raise BadLoss(step.number, step.position, None, None)
            return
        loss = math.fsum(losses) / self.divisor  # which is exact, and so the same in any order
        if self.recovery:
            deviations = deviations_above(loss, self.recent)
            if is_alarm(self.recovery, deviations):
                raise BadLoss(step.number, step.position, loss, deviations)
            self.highest = max(self.highest, deviations)
        self.recent.append(loss)

    def dump(self) -> dict[str, Any]:
        return {"recent": list(self.recent), "highest": self.highest}
