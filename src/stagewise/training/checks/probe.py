"""The probe: a few training inputs and the trained model's outputs, which a rebuilt model must reproduce."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn.parameter import is_lazy

from stagewise.checkpoints.codec import NotPortable, decode, encode
from stagewise.config.schema.settings import Trainer as TrainerSettings
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError
from stagewise.patches import of_lightning
from stagewise.store import atomic
from stagewise.store.folders import PROBE, SYNTHETIC_PROBE
from stagewise.training.checks.call_recorder import Call, CallRecorder
from stagewise.training.checks.extra_passes import Irreversible, extra_pass, in_eval_mode
from stagewise.training.lightning.internals import pretending_to_validate
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.sharded_tensors import is_sharded, local, sharded_like
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.user_state.snapshot import Snapshot
from stagewise.weights.loading.matching import storage_identity

log = logging.getLogger(__name__)

_MAX_TENSORS = 16
_MAX_VALUES = 4096
_SMALLEST_SCALE = 0.01  # an output near zero is a difference of larger numbers, and has their rounding error
_REPEATS = 16
_SPREADS_ALLOWED = 4
_DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}

Result = TypeVar("Result")

Answer = list[tuple[list[int], Tensor]]
"""For each float tensor in an output: its shape, and some of its values."""


@dataclass
class Probe:
    """The recorded calls and their outputs. A stage's probe.pt stores these fields."""

    calls: list[Call]
    blank_batch: Any = None  # a loader's batch of one sample of zeros, encoded as in a checkpoint
    step: int | None = None  # of the answers
    device: str = "cpu"
    answers: list[Answer | None] = dataclasses.field(default_factory=list)  # None for a call that cannot be repeated

    @classmethod
    def load(cls, path: Path) -> "Probe | None":
        if not path.exists():
            return None
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            return cls(**{**stored, "calls": [Call(**call) for call in stored["calls"]]})
        except Exception:  # damage can show as any error
            raise StagewiseError(f"{path} is damaged. Remove it; the model is then rebuilt without a check.") from None

    def save(self, path: Path) -> None:
        with atomic.replacing(path) as temporary, temporary.open("wb") as file:
            torch.save({**vars(self), "calls": [vars(call) for call in self.calls]}, file)


class ProbeRecorder:
    """Writes the probe during training: its inputs at the first step, and its outputs with the result."""

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.path = context.folder.path / PROBE
        self.is_writer = context.process_group.rank == 0
        self.probe = Probe.load(self.path) if self.is_writer else None
        self.first_step = context.start_point.step

    @property
    def needs_inputs(self) -> bool:
        return self.is_writer and self.probe is None

    @contextmanager
    def recording(self, batch: Any) -> Iterator[None]:
        """Context around a micro-batch that records how it calls the model."""
        context = self.context
        strategy, recorder = (
            context.trainer.strategy,
            CallRecorder(context.module, context.loop.data.layout.micro_batch_size),
        )
        blank = _blank(batch)

        def recorded_step(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with recorder.recording(is_compiled=context.stage.settings.trainer.compile):
                return training_step(*args, **kwargs)

        with of_lightning.wrapping_training_step(strategy, recorded_step):
            yield
        self.probe = Probe(recorder.calls, blank)
        self.probe.save(self.path)

    def answer(self, weights: Mapping[str, Any], paths: Sequence[Path]) -> None:
        """Write the probe with this step's outputs. Under fsdp, all ranks must run the model together."""
        context, probe, settings = self.context, self.probe, self.context.stage.settings
        if settings.is_sharded:
            probe = context.process_group.from_rank(0, lambda: probe)
        if probe is None:
            return
        answered = self._answered(probe, weights)
        for path in paths if self.is_writer else ():
            path.parent.mkdir(exist_ok=True)
            with_samples = path == self.path  # so that only one file of a result holds training data
            (answered if with_samples else dataclasses.replace(answered, calls=[], blank_batch=None)).save(path)
        if context.stage.has_remote and self.path in paths:
            synthetic = self._answered(_without_samples(probe), weights)
            if self.is_writer:
                synthetic.save(context.folder.path / SYNTHETIC_PROBE)

    def _answered(self, probe: Probe, weights: Mapping[str, Any]) -> Probe:
        context = self.context
        with context.process_group.as_single_process():
            answers = _answers_to(probe.calls, context.module, weights, context.stage.settings.trainer)
        return dataclasses.replace(probe, step=context.loop.step, device=context.module.device.type, answers=answers)


def _without_samples(probe: Probe) -> Probe:
    """Return the probe with made-up inputs of the same shapes and types."""
    generator = torch.Generator().manual_seed(0)

    def made_up(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return torch.rand(value.shape, generator=generator).to(value.dtype)
        if isinstance(value, Tensor):  # ones are valid as ids, masks and lengths, unless there are only zeros
            is_valid = value.layout == torch.strided and not value.is_complex() and bool((value > 0).any())
            return torch.full(value.shape, int(is_valid), dtype=value.dtype)
        if isinstance(value, np.ndarray | np.generic):
            return np.zeros_like(value)[()]
        if isinstance(value, bool | None):
            return value
        if isinstance(value, int | float):
            return type(value)(value > 0)
        if isinstance(value, str | bytes):
            return type(value)()
        if isinstance(value, dict):
            return {key: made_up(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(made_up, value))
        raise NotPortable(type(value).__name__)

    def encoded(arguments: Any) -> Any:
        with suppress(NotPortable):
            return encode(made_up(decode(arguments)))
        return None

    calls = [Call(call.path, arguments) for call in probe.calls if (arguments := encoded(call.arguments))]
    return Probe(calls, None if probe.blank_batch is None else encoded(probe.blank_batch))


def _answers_to(
    calls: list[Call], module: LightningModule, weights: Mapping[str, Any], settings: TrainerSettings
) -> list[Answer | None]:
    """Return the outputs under the result's `weights`, which may be an average or whatever a hook has saved."""

    def answer_all() -> list[Answer | None]:
        answers: list[Answer | None] = [None] * len(calls)
        for number, call in enumerate(calls):
            with suppress(Exception):  # it may work only in training mode, or with a whole batch
                answers[number] = answer_to(module, call, seed=0)
        return answers

    with suppress(Irreversible):
        return evaluate_with(module, weights, settings, answer_all)
    return [None] * len(calls)


def _blank(batch: Any) -> Any:
    """Return a batch like this one with a single all-zero sample, or None if it cannot be stored."""

    def zeros(tensor: Tensor) -> Tensor:
        return torch.zeros((1, *tensor.shape[1:])[: tensor.ndim], dtype=tensor.dtype)

    with suppress(NotPortable):
        return apply_to_collection(encode(batch), Tensor, zeros)
    return None


def difference_from_training(
    module: LightningModule, probe: Probe, settings: TrainerSettings, weights: Mapping[str, Any] | None = None
) -> str | None:
    """Describe how the module's outputs differ from the recorded ones beyond rounding and randomness, or None."""
    try:
        return evaluate_with(module, weights or {}, settings, partial(_difference, module, probe, settings))
    except Irreversible as reason:
        log.info("The model is not checked against training, as %s.", reason)
        return None


def _difference(module: LightningModule, probe: Probe, settings: TrainerSettings) -> str | None:
    on_other_device = module.device.type != probe.device
    rounding = expected_rounding(settings, {module.device.type, probe.device})
    for call, recorded in zip(probe.calls, probe.answers, strict=True):
        if not recorded:
            continue
        name = call.path or "forward"
        try:
            first = answer_to(module, call, seed=0)
        except Exception as error:
            if on_other_device:  # the code may hard-code a device
                log.info("%s cannot be checked against training on this device: %s", name, error)
                continue
            return f"{name} fails with {type(error).__name__}: {error}"
        distance = distance_between(first, recorded)
        if distance <= 10 * rounding:
            continue
        # A different device has different random numbers. On the same device, only an unsaved generator does.
        seeds = range(1, _REPEATS + 1) if on_other_device else [0] * _REPEATS
        if Snapshot({"": module}).iterators(with_files=False):  # an iterator's next values must not pass for randomness
            seeds = []
        jitter = torch.Generator().manual_seed(0)
        spread = max(
            (distance_between(answer_to(module, call, seed, rounding, jitter), first) for seed in seeds), default=0
        )
        if distance > 10 * rounding + _SPREADS_ALLOWED * spread:
            amount = f"differs by {distance:.2%}" if math.isfinite(distance) else "differs in shape, or is not finite"
            return f"the output of {name} {amount}"
    return None


def expected_rounding(settings: TrainerSettings, devices: set[str]) -> float:
    """The relative error to expect in an output."""
    if "16" in settings.precision or settings.matmul_precision == "medium":
        return 5e-3
    return 1e-3 if "cuda" in devices or settings.matmul_precision == "high" else 1e-5


def answer_to(
    module: LightningModule, call: Call, seed: int, noise: float = 0, jitter: torch.Generator | None = None
) -> Answer:
    """Replay the call under a seed. `noise` perturbs the inputs as rounding might, which some models amplify."""

    def prepared(tensor: Tensor) -> Tensor:
        if noise and tensor.is_floating_point():
            tensor = (tensor * (1 + noise * torch.randn(tensor.shape, generator=jitter))).to(tensor.dtype)
        return tensor.to(module.device, copy=True)

    reseed(derive_seed("probe", seed))
    outputs: list[Tensor] = []
    make, strategy = partial(call.make, module, prepared), module.trainer.strategy
    _collect(strategy.run_model(make) if isinstance(strategy, OrderedStrategy) else make(), outputs)
    return [
        (
            list(output.shape),
            output.reshape(-1)[:: output.numel() // _MAX_VALUES + 1].to("cpu", torch.float64, copy=True),
        )
        for output in outputs[:_MAX_TENSORS]
    ]


def _collect(value: Any, found: list[Tensor]) -> None:
    """Add the float tensors within an output to `found`, in an order that probe.pt relies on."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.layout == torch.strided:
            found.append(value)
    elif isinstance(value, Mapping):
        _collect([value[key] for key in sorted(value, key=str)], found)
    elif isinstance(value, list | tuple):
        for item in value:
            _collect(item, found)
    elif dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        _collect(getattr(value, "__dict__", {}), found)


def distance_between(found: Answer, expected: Answer) -> float:
    """The largest relative error among the tensors."""
    if [shape for shape, _ in found] != [shape for shape, _ in expected]:
        return math.inf
    largest = 0.0
    for (_, values), (_, wanted) in zip(found, expected, strict=True):
        finite = wanted.isfinite()
        if not torch.equal(finite, values.isfinite()):
            return math.inf
        if finite.any():
            error, scale = (float(tensor[finite].square().mean().sqrt()) for tensor in (values - wanted, wanted))
            largest = max(largest, error / max(scale, _SMALLEST_SCALE))
    return largest


def evaluate_with(
    module: LightningModule, weights: Mapping[str, Any], settings: TrainerSettings, function: Callable[[], Result]
) -> Result:
    """Call the function as an extra pass: with these weights, in eval mode and in training's precision."""
    bits, _, kind = settings.precision.partition("-")
    default_dtype = torch.get_default_dtype()
    autocast = torch.autocast(module.device.type, _DTYPES[bits]) if kind == "mixed" else nullcontext()

    def in_eval() -> Result:
        with pretending_to_validate(module.trainer), in_eval_mode(module), with_weights(module, weights), autocast:
            return function()

    try:
        torch.set_default_dtype(default_dtype if kind == "mixed" else _DTYPES[bits])
        return extra_pass(module.trainer, in_eval)
    finally:
        torch.set_default_dtype(default_dtype)


@contextmanager
def with_weights(module: LightningModule, weights: Mapping[str, Any]) -> Iterator[None]:
    """Context in which the module has these weights."""
    swapped, overwritten = [], []
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        saved = weights.get(name)
        if (
            isinstance(saved, Tensor)
            and not is_lazy(tensor)
            and storage_identity(saved) != storage_identity(tensor)
            and saved.shape == tensor.shape
        ):
            if is_sharded(tensor):  # FSDP gathers from its own storage, so copy in place
                overwritten.append((local(tensor), local(tensor).clone()))
                local(tensor).copy_(local(sharded_like(tensor, saved)))
            else:
                swapped.append((tensor, tensor.data))
                tensor.data = saved.to(tensor)
    try:
        yield
    finally:
        for rows, trained in overwritten:
            rows.copy_(trained)
        for tensor, trained in swapped:
            tensor.data = trained
