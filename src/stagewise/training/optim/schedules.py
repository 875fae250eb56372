"""Stagewise's two schedules: warm-up for any optimizer, and warmup-stable-decay over a whole stage."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stagewise.errors import StagewiseError


class WarmupStableDecay(LRScheduler):
    """Rises for the fraction `warmup` of the stage, holds, and decays linearly to `final` times the rate."""

    def __init__(
        self, optimizer: Optimizer, stage_steps: float, warmup: float = 0.05, decay: float = 0.2, final: float = 0
    ) -> None:
        if stage_steps == float("inf"):
            raise StagewiseError("WarmupStableDecay needs the stage's length, but its stream has none. Use steps.")
        if min(warmup, decay, final) < 0 or warmup + decay > 1:
            raise StagewiseError("WarmupStableDecay's warmup and decay are fractions of the stage, together at most 1.")
        # Checkpoints store these attributes by name.
        self.steps = int(stage_steps)
        self.final = final
        self.rising = round(warmup * stage_steps)
        self.falling = round(decay * stage_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rise = min(1, (self.last_epoch + 1) / max(1, self.rising))
        left = min(1, max(1, self.steps - self.last_epoch) / max(1, self.falling))
        return [base * rise * (self.final + (1 - self.final) * left) for base in self.base_lrs]


class Warmup:
    """Scales the rates only during an optimizer's step. No scheduler sees that, so it combines with any scheduler."""

    def __init__(self, steps: int, start: int, current_step: Callable[[], int]) -> None:
        self.steps = steps
        self.start = start
        self.current_step = current_step
        self.unscaled: list[tuple[dict[str, Any], Any]] = []

    def factor(self) -> float:
        done = self.current_step() - self.start + 1
        return done / self.steps if done < self.steps else 1

    def rates(self, optimizers: Sequence[Optimizer]) -> list[float | None]:
        """Return each parameter group's rate for the next step; None where the optimizer chooses its own."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "lr" in group]
        return [group["lr"] * self.factor() if group["lr"] else group["lr"] for group in groups]

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Hook into the optimizers' steps, unless warm-up is over."""
        if self.factor() < 1:
            for optimizer in optimizers:
                optimizer.register_step_pre_hook(self._scale)
                optimizer.register_step_post_hook(self._restore)

    def _scale(self, optimizer: Optimizer, *_: Any) -> None:
        self.unscaled = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        for group, rate in self.unscaled:
            group["lr"] = rate * self.factor()

    def _restore(self, *_: Any) -> None:
        for group, rate in self.unscaled:
            group["lr"] = rate
