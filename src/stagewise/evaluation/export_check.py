"""Compares an export's output, once its own library has loaded it, with the probe that training recorded."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from stagewise.checkpoints.codec import NotPortable, decode, encode
from stagewise.errors import StagewiseError, some_of
from stagewise.evaluation.restoring import RestoredStage, StageFiles, weights_precision
from stagewise.evaluation.trained_model import restore_without_split
from stagewise.nested import tree_leaves, tree_map
from stagewise.store.folders import PROBE
from stagewise.store.job_context import JobContext
from stagewise.tensor_files.reading import read_tensor
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.training.checks.call_recorder import Call
from stagewise.training.checks.extra_passes import Irreversible
from stagewise.training.checks.probe import Answer, Probe, answer_to, distance_between, evaluate_with, expected_rounding
from stagewise.training.lightning.caches import turn_caches_off
from stagewise.training.process_state import process_state_restored
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import plain_name, raw_entry, weights_in
from stagewise.weights.loading.adapter_layers import peft_models
from stagewise.weights.loading.float_types import convert_tensors
from stagewise.weights.pretrained_folders import DoesNotOpen

log = logging.getLogger(__name__)

Recorded = list[tuple[Call, Answer]]
"""Calls to one part of the model or its submodules, with paths relative to that part, and their outputs."""

_MAX_MULTIPLICATIONS = 2e12  # about a minute on one core
_SPREADS_ALLOWED = 4
_ROUNDING_IN_16_BITS, _ROUNDING_OF_A_MERGE = 5e-3, 1e-4
_16_BITS = {"bf16": torch.bfloat16, "16": torch.float16}


class ExportCheck:
    """Checks one job's exports. The user's code runs only if the probe cannot be run on the export itself."""

    def __init__(self, job: JobContext, checkpoint: CheckpointFile) -> None:
        self.job = job
        self.checkpoint = checkpoint
        self.settings = job.stage.settings.trainer
        self._recorded: dict[str, Recorded] = {}  # by the plain path of a part

    @functools.cached_property
    def _probe(self) -> Probe | None:
        """The recorded probe, or None if there is none to compare with or the model is too large for a CPU job."""
        probe = Probe.load(self.job.folder.path / PROBE)
        if probe is None or probe.step != self.checkpoint.step or not any(probe.answers):
            return None
        weights = sum(tensor.elements for tensor in weights_in(self.checkpoint).tensors.values())
        if weights * sum(map(_positions, probe.calls)) > _MAX_MULTIPLICATIONS:
            log.info("The model is too large to run in this job, so only its weights are compared.")
            return None
        return probe

    def rebuild(self) -> RestoredStage | None:
        """Rebuild the stage from the user's code, and raise if its output differs. None if it cannot be checked."""
        job = self.job
        if self._probe is None or job.stage.settings.is_sharded:  # it may not fit in one process
            return None
        files = StageFiles(job.store, job.folder.path, self.checkpoint.path, None)
        try:
            with process_state_restored():
                precision = weights_precision(self.settings.precision)
                return restore_without_split(job.stage, files, precision, needs_batch_hooks=False)
        except Exception as error:  # its code may name a device, or need data that is not here
            if self._probe.device == "cpu" and type(error) is StagewiseError:
                raise
            log.info("Only the weights are compared, as the model cannot be built in this job: %s", error)
            return None

    def recorded_for(self, path: str, restored: RestoredStage | None = None) -> Recorded:
        """Return the recorded calls of a part. Training records only outermost calls; a rebuild gives inner ones."""
        if self._probe and path not in self._recorded:
            within = plain_name(f"{raw_entry(self.checkpoint)['model_prefix']}{path}".rstrip(".") + ".").lstrip(".")
            pairs = [pair for pair in zip(self._probe.calls, self._probe.answers, strict=True) if pair[1]]
            self._recorded[path] = [
                (Call(name.removeprefix(within).rstrip("."), call.arguments), answer)
                for call, answer in pairs
                if answer and (name := plain_name(f"{call.path}.").lstrip(".")).startswith(within)
            ]
            if not self._recorded[path] and (restored := restored or self.rebuild()):
                self._recorded[path] = self._inner_calls(restored, path, [call for call, _ in pairs])
        return self._recorded.get(path, [])

    def _inner_calls(self, restored: RestoredStage, path: str, outer: list[Call]) -> Recorded:
        part, calls = part_at(restored.model, path), []

        def note(module: nn.Module, args: Any, kwargs: Any) -> None:
            with suppress(NotPortable):
                calls.append(Call("", encode((args, kwargs))))

        def record() -> Recorded:
            with part.register_forward_pre_hook(note, with_kwargs=True), suppress(Exception):
                for call in outer:
                    call.make(restored.module, Tensor.clone)
            return [(call, _answer_of(part, call)) for call in calls[:1]]

        with suppress(Irreversible):
            return evaluate_with(restored.module, {}, self.settings, record)
        return []

    def compare(self, model: nn.Module, path: str, opener: str, restored: RestoredStage | None = None) -> bool:
        """Raise unless `model` gives the recorded output of the part at `path`. Return False if they cannot be
        compared.

        `restored` is the stage that the model was taken from, if any. The model may be left in a different dtype.
        """
        if getattr(getattr(model, "config", None), "quantization_config", None):  # merging requantizes its weights
            return False
        recorded = self.recorded_for(path, restored)
        turn_caches_off(model)
        measure = functools.partial(self._excess, model, recorded)
        try:
            if restored:
                distance = evaluate_with(restored.module, {}, self.settings, measure)
            else:
                with self._as_in_training():
                    distance = measure()
        except Exception as error:
            # A subclass may take different arguments than the library's class, and a GPU has different kernels.
            if isinstance(error, TypeError | Irreversible) or (self._probe and self._probe.device != "cpu"):
                log.info("Only the weights are compared, as the model does not run in this job: %s", error)
                return False
            raise DoesNotOpen(f"{opener} gives a model that fails with {type(error).__name__}: {error}") from None
        if distance:
            amount = f"differs by {distance:.2%}" if math.isfinite(distance) else "is not finite"
            raise DoesNotOpen(
                f"{opener} gives a different model than was trained: on samples that training recorded, its output "
                f"{amount}. The files hold weights and configs, but no hooks, custom forward or other state. "
                f"To write them anyway, remove {self.job.folder.path / PROBE}."
            )
        return distance is not None

    def _excess(self, model: Any, recorded: Recorded) -> float | None:
        """Return the distance from the recorded outputs: 0 if rounding explains it, None if nothing is comparable."""
        first = [_answer_of(model, call) for call, _ in recorded]
        distance, allowed = _largest_distance(first, [answer for _, answer in recorded]), 10 * self._rounding(model)
        if distance is None or distance <= allowed:
            return None if distance is None else 0

        def spread(seed: int = 0) -> float:
            found = _largest_distance([_answer_of(model, call, seed) for call, _ in recorded], first) or 0
            return found if math.isfinite(found) else 0

        # Measure how much the model's own output varies with the random seed, the kernel and the precision.
        assert self._probe is not None
        spreads = [spread(seed=1) if self._probe.device != "cpu" else 0]
        if hasattr(model, "set_attn_implementation"):  # which a config does not keep
            model.set_attn_implementation("eager")
            spreads.append(spread())
        if self._has_16_bits(model):
            dtype = torch.float32 if _is_narrow(model) else torch.bfloat16
            convert_tensors(model, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
            with suppress(RuntimeError), torch.autocast("cpu", enabled=False):
                spreads.append(spread())
        return 0 if distance <= allowed + _SPREADS_ALLOWED * max(spreads) else distance

    def _has_16_bits(self, model: nn.Module) -> bool:
        stored = weights_in(self.checkpoint, "state_dict").tensors.values()
        return "16" in self.settings.precision or _is_narrow(model) or any("float16" in one.dtype for one in stored)

    def _rounding(self, model: nn.Module) -> float:
        return max(
            expected_rounding(self.settings, {"cpu", self._probe.device if self._probe else "cpu"}),
            _ROUNDING_IN_16_BITS * self._has_16_bits(model),
            _ROUNDING_OF_A_MERGE * bool(raw_entry(self.checkpoint).get("adapters") or self.job.stage.settings.adapter),
        )

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        bits, _, kind = self.settings.precision.partition("-")
        with torch.no_grad(), torch.autocast("cpu", _16_BITS.get(bits, torch.bfloat16), enabled=kind == "mixed"):
            yield


def verify_exported_values(path: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Raise unless safetensors reads these tensors from the file or folder, at most rounded."""
    missing, lost = set(tensors), []
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                found, trained = opened.get_tensor(key), read_tensor(tensors[key])
                missing.remove(key)
                is_finite = found.dtype == trained.dtype or torch.equal(
                    found.float().isfinite(), trained.float().isfinite()
                )
                if not (is_finite and torch.equal(_bytes(found), _bytes(trained.to(found.dtype)))):
                    lost.append(key)
    if lost or missing:
        raise StagewiseError(
            f"The export does not hold the trained values of {some_of([*lost, *missing], 4)}. If export.dtype has too "
            "small a range for them, choose bfloat16 or float32."
        )


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def part_at(model: nn.Module, path: str) -> nn.Module:
    """Return the part at this plain path: its PeftModel if it has one, or else the module without any wrappers."""
    parts: list[nn.Module] = [part for name, part in model.named_modules() if plain_name(f"{name}.").strip(".") == path]
    return next((part for part in parts if part in peft_models(model).values()), parts[-1])


class _Caller(nn.Module):
    """Calls a model as a user would: with inputs in the type of its weights."""

    device, trainer = torch.device("cpu"), SimpleNamespace(strategy=None)  # the probe reads these from a module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dtype = getattr(self.model, "dtype", None) if hasattr(self.model, "config") else None

        def cast(value: Any) -> Any:
            return value.to(dtype) if dtype and isinstance(value, Tensor) and value.is_floating_point() else value

        return self.model(*tree_map(cast, args), **tree_map(cast, kwargs))


def _answer_of(model: nn.Module, call: Call, seed: int = 0) -> Answer:
    caller: Any = _Caller(model.get_submodule(call.path))
    return answer_to(caller, Call("", call.arguments), seed)


def _largest_distance(found: list[Answer], expected: list[Answer]) -> float | None:
    """Return the largest distance between outputs, or None if no two tensors have the same shape.

    A subclass may return more than the library's class, or a different loss. So each tensor is compared with the
    nearest one of its shape, and scalars are compared only if there is nothing else.
    """
    distances = []
    for answer, wanted in zip(found, expected, strict=True):
        for tensor in [one for one in answer if one[0]] or answer:
            if alike := [other for other in wanted if other[0] == tensor[0]]:
                distances.append(min(distance_between([tensor], [other]) for other in alike))
    return max(distances, default=None)


def _is_narrow(model: nn.Module) -> bool:
    return any(weight.dtype in _16_BITS.values() for weight in model.parameters())


def _positions(call: Call) -> int:
    """Estimate how often the call uses each weight: once per token, row of features or row of pixels."""
    tensors = [leaf for leaf in tree_leaves(decode(call.arguments)) if isinstance(leaf, Tensor) and leaf.ndim]
    return max((math.prod(one.shape[:-1] if one.is_floating_point() else one.shape[:2]) for one in tensors), default=1)
