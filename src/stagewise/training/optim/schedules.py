"""Stagewise's two schedules: warm-up for any optimizer, and warmup-stable-decay over a whole stage."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stagewise.errors import StagewiseError


class WarmupStableDecay(LRScheduler):
    """Rises for the fraction `warmup` of the stage, holds, and decays linearly to `final` times the rate."""

    tokens: tuple[int, int] | None = None  # in a stage that goes by tokens, those before and after the coming step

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
        before, after = self.tokens or (self.last_epoch, self.last_epoch + 1)
        rise = min(1, max(1, after) / max(1, self.rising))
        left = min(1, max(1, self.steps - before) / max(1, self.falling))
        return [base * rise * (self.final + (1 - self.final) * left) for base in self.base_lrs]

    def go_by_tokens(self, before: int, after: int) -> None:
        """Set the rates for a step, if the stage's length and so `stage_steps` count tokens."""
        self.tokens = before, after
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            group["lr"] = rate


def has_same_rates(spec: Mapping[str, Any], lengths: Collection[float], done: int) -> bool:
    """Whether a WarmupStableDecay gives equal rates for all these lengths, until `done` steps or tokens are past."""
    defaults = inspect.signature(WarmupStableDecay).parameters
    warmup, decay = (spec.get(name, defaults[name].default) for name in ("warmup", "decay"))
    has_same_rise = len({max(1, round(warmup * length)) for length in lengths}) == 1
    return has_same_rise and all(max(1, length - done) >= round(decay * length) for length in lengths)


def take_own_lengths(configs: Sequence[Any], states: Sequence[dict[str, Any]]) -> None:
    """Give each saved WarmupStableDecay the lengths of the one that the trainer has built."""
    for config, state in zip(configs, states, strict=False):
        if isinstance(built := config.scheduler, WarmupStableDecay):
            state.update(steps=built.steps, rising=built.rising, falling=built.falling)


class Warmup:
    """The factor by which `warmup_steps` scales the rates."""

    def __init__(self, steps: int, start: int) -> None:
        self.steps = steps
        self.start = start

    def factor(self, step: int) -> float:
        done = step - self.start + 1
        return done / self.steps if done < self.steps else 1
