"""Records what each step of a trial gets, computes and leaves, and finds the first difference between two trials."""

import hashlib
import math
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import BaseModel
from torch import Tensor
from torch.nn.parameter import is_lazy

from stagewise.checkpoints.state_dicts import weights_digest
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.splits import worker_count
from stagewise.training.lightning.internals import is_accumulating
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.shares import whole

_MAX_DEPTH = 6


class StepTrace(BaseModel):
    """One step, as one process has seen it."""

    step: int = 0  # counts from the stage's start, and from 1
    batches: dict[int, str] = {}  # a digest for each micro-batch, by its number in the step
    losses: list[str] = []  # of each backward pass; as text, since JSON has no NaN
    gradient_norms: dict[str, str] = {}
    weights: dict[str, str] = {}  # a digest for each, after the step
    batch_size: int = 0
    micro_batch_size: int = 0
    workers: int = 0


class Difference(BaseModel):
    step: int
    arose_in: Literal["data", "forward", "update"]
    detail: str


class Tracer(Callback):
    """Appends each step to its process's file in `folder`, and asks for a stop after each step in `stops`."""

    def __init__(self, folder: str, stops: Sequence[int]) -> None:
        self.folder = Path(folder)
        self.stops = stops
        self.trace = StepTrace()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        data = trainer.train_dataloader
        assert isinstance(data, TrainingData)
        trace, layout = self.trace, data.layout
        if not trace.batches:
            file = self._file(trainer)
            trace.step = len(file.read_bytes().splitlines()) + 1 if file.exists() else 1
            trace.batch_size, trace.micro_batch_size = layout.batch_size, layout.micro_batch_size
            trace.workers = worker_count(data.settings, data.source)
            if trace.step in self.stops:
                signal.raise_signal(signal.SIGTERM)
        digest = hashlib.sha256(" ".join(_contents(batch, 0)).encode()).hexdigest()
        trace.batches[layout.local_micro_batches[len(trace.batches)]] = digest

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        processes = 1 if isinstance(trainer.strategy, OrderedStrategy) else trainer.world_size  # DDP divides later
        self.trace.losses.append(repr(loss.detach().double().sum().item() / processes))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        for name, parameter in pl_module.named_parameters():
            if parameter.grad is not None and self.trace.step == 1:
                self.trace.gradient_norms[name] = repr(whole(parameter.grad).to_dense().abs().double().norm().item())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if is_accumulating(trainer):
            return
        tensors = [*pl_module.named_parameters(), *pl_module.named_buffers()]
        self.trace.weights = {
            name: weights_digest({name: whole(tensor)}) for name, tensor in tensors if not is_lazy(tensor)
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._file(trainer).open("a", encoding="utf-8") as file:
            print(self.trace.model_dump_json(), file=file)
        self.trace = StepTrace()

    def _file(self, trainer: Trainer) -> Path:
        return self.folder / f"rank-{trainer.global_rank}.jsonl"


def _contents(value: Any, depth: int) -> Iterator[str]:
    """Texts that are equal for equal batches. An object's repr would hold its address."""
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


def read_traces(folder: Path) -> list[list[StepTrace]]:
    """For each step, what each process has recorded."""
    files = sorted(folder.glob("rank-*.jsonl"))
    by_rank = [[StepTrace.model_validate_json(line) for line in file.read_bytes().splitlines()] for file in files]
    return [list(step) for step in zip(*by_rank, strict=True)]


def first_difference(
    expected: list[list[StepTrace]], found: list[list[StepTrace]], tolerance: float | None = None
) -> Difference | None:
    """With a `tolerance`, only the first step's numbers are compared: an optimizer soon enlarges any rounding."""
    for step, (one, other) in enumerate(zip(expected, found, strict=False), 1):
        if _batches(one) != _batches(other):
            return Difference(step=step, arose_in="data", detail="the batch is another")
        if tolerance is None:
            difference = _difference_in_bits(_as_one_process(one), _as_one_process(other))
        else:
            difference = _difference_beyond_rounding(one, other, tolerance) if step == 1 else None
        if difference:
            return difference
    if len(expected) != len(found):
        detail = f"the stage ends after {len(found)} steps, and not after {len(expected)}"
        return Difference(step=min(len(expected), len(found)) + 1, arose_in="data", detail=detail)
    return None


def _batches(ranks: list[StepTrace]) -> dict[int, str]:
    return {number: digest for trace in ranks for number, digest in trace.batches.items()}


def _as_one_process(ranks: list[StepTrace]) -> StepTrace:
    """The first rank's trace, with the losses of all in the order of their micro-batches."""
    losses = [loss for of_round in zip(*(trace.losses for trace in ranks), strict=False) for loss in of_round]
    return ranks[0].model_copy(update={"losses": losses})


def _difference_in_bits(one: StepTrace, other: StepTrace) -> Difference | None:
    if one.losses != other.losses:
        detail = f"the same batch gives the loss {', '.join(other.losses)}, and not {', '.join(one.losses)}"
        return Difference(step=one.step, arose_in="forward", detail=detail)
    for name, digest in one.weights.items():
        if other.weights.get(name) != digest:
            return Difference(step=one.step, arose_in="update", detail=f"the same loss leaves another {name}")
    return None


def _difference_beyond_rounding(one: list[StepTrace], other: list[StepTrace], tolerance: float) -> Difference | None:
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
