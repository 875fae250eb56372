"""Records a step's batches, losses and weights, and finds the first difference between two runs of the step.

Both the resume check and `stagewise verify` use this.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import BaseModel
from torch import Tensor
from torch.nn.parameter import is_lazy

from stagewise.checkpoints.state_dicts import weights_digest
from stagewise.data.loading.repeatability import sample_digest
from stagewise.data.loading.training_data import TrainingData
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.sharded_tensors import is_sharded, local, whole
from stagewise.user_state.snapshot import sampled

_MAX_DEPTH = 6


class StepTrace(BaseModel):
    """One step, as one process has seen it."""

    batches: dict[int, str] = {}  # a digest for each micro-batch, by its number in the step
    losses: list[str] = []  # of each backward pass; as text, since JSON has no NaN
    gradient_norms: dict[str, str] = {}
    weights: dict[str, str] = {}  # a digest for each, after the step


class Difference(BaseModel):
    step: int
    arose_in: Literal["data", "forward", "update"]
    detail: str


class Tracer(Callback):
    """Traces the current step. Unless `thorough`, it samples only a few values of each tensor."""

    def __init__(self, *, thorough: bool) -> None:
        self.thorough = thorough
        self.trace = StepTrace()
        self.module: LightningModule | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        data = trainer.train_dataloader
        assert isinstance(data, TrainingData)
        contents = " ".join(_contents(batch, 0)) if self.thorough else str(sample_digest(batch))
        number = data.layout.local_micro_batches[len(self.trace.batches)]
        self.trace.batches[number] = hashlib.sha256(contents.encode()).hexdigest()[:16]
        self.module = pl_module

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        processes = 1 if isinstance(trainer.strategy, OrderedStrategy) else trainer.world_size  # DDP divides later
        self.trace.losses.append(repr(loss.detach().double().sum().item() / processes))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        for name, parameter in pl_module.named_parameters() if self.thorough else ():
            if parameter.grad is not None:
                self.trace.gradient_norms[name] = repr(whole(parameter.grad).to_dense().abs().double().norm().item())

    def take(self) -> StepTrace:
        """After the step's update."""
        trace, module, self.trace = self.trace, self.module, StepTrace()
        assert module is not None
        if self.thorough:
            named = [*module.named_parameters(), *module.named_buffers()]
            tensors = {name: whole(tensor) for name, tensor in named if not is_lazy(tensor)}
        elif module.global_rank == 0:
            trained = {name: one for name, one in module.named_parameters() if one.requires_grad and not is_lazy(one)}
            tensors = {
                name: sampled(local(one) if is_sharded(one) else one)
                for name, one in trained.items()
                if one.layout == torch.strided
            }
        else:
            tensors = {}
        trace.weights = {name: weights_digest({name: tensor})[:16] for name, tensor in tensors.items()}
        return trace


def _contents(value: Any, depth: int) -> Iterator[str]:
    """Yield strings that are equal for equal batches. An object's repr would contain its address."""
    if isinstance(value, Tensor):
        yield weights_digest(dict(enumerate(value.unbind())) if value.is_nested else {"": value})  # type: ignore[arg-type]
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value)
    elif depth < _MAX_DEPTH:
        for part in _parts(value):
            yield from _contents(part, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    return list(getattr(value, "__dict__", {}).values())


def first_difference(
    expected: Sequence[Sequence[StepTrace]],
    found: Sequence[Sequence[StepTrace]],
    tolerance: float | None = None,
    *,
    by_effect: bool = False,
) -> Difference | None:
    """Return the first difference. `expected` and `found` hold, for each step, the trace of each rank.

    With a `tolerance`, only the first step's numbers are compared, as an optimizer soon amplifies any rounding. With
    `by_effect`, a different batch is reported only if the numbers differ too, as it may hold a time or a temporary
    path.
    """
    for step, (one, other) in enumerate(zip(expected, found, strict=False), 1):
        if tolerance is None:
            difference = _difference_in_bits(step, _as_one_process(one), _as_one_process(other))
        else:
            difference = _difference_beyond_rounding(one, other, tolerance) if step == 1 else None
        if _batches(one) != _batches(other) and (difference or not by_effect):
            return Difference(step=step, arose_in="data", detail="the batches differ")
        if difference:
            return difference
    if len(expected) != len(found):
        detail = f"the stage ends after {len(found)} steps, and not after {len(expected)}"
        return Difference(step=min(len(expected), len(found)) + 1, arose_in="data", detail=detail)
    return None


def _batches(ranks: Sequence[StepTrace]) -> dict[int, str]:
    return {number: digest for trace in ranks for number, digest in trace.batches.items()}


def _as_one_process(ranks: Sequence[StepTrace]) -> StepTrace:
    """Return rank 0's trace, with the losses of all ranks in micro-batch order."""
    losses = [loss for of_round in zip(*(trace.losses for trace in ranks), strict=False) for loss in of_round]
    return ranks[0].model_copy(update={"losses": losses})


def _difference_in_bits(step: int, one: StepTrace, other: StepTrace) -> Difference | None:
    if one.losses != other.losses:
        detail = f"the same batch gives the loss {', '.join(other.losses)}, and not {', '.join(one.losses)}"
        return Difference(step=step, arose_in="forward", detail=detail)
    for name, digest in one.weights.items():
        if other.weights.get(name) != digest:
            return Difference(step=step, arose_in="update", detail=f"the same loss gives a different {name}")
    return None


def _difference_beyond_rounding(
    one: Sequence[StepTrace], other: Sequence[StepTrace], tolerance: float
) -> Difference | None:
    expected, found = (sum(float(loss) for trace in ranks for loss in trace.losses) for ranks in (one, other))
    if abs(expected - found) > tolerance * max(1, abs(expected)):
        detail = f"the same batch gives the loss {found:.6g}, and not {expected:.6g}"
        return Difference(step=1, arose_in="forward", detail=detail)
    norms = {name: float(norm) for name, norm in one[0].gradient_norms.items()}
    allowed = tolerance * math.hypot(*norms.values())
    for name, norm in norms.items():
        other_norm = float(other[0].gradient_norms.get(name, 0))
        if abs(norm - other_norm) > allowed:
            detail = f"the gradient of {name} has the norm {other_norm:.6g}, and not {norm:.6g}"
            return Difference(step=1, arose_in="update", detail=detail)
    return None
