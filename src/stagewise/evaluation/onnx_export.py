"""Exports a stage's model to ONNX, and keeps the file only if onnxruntime agrees with PyTorch."""

import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.config.schema.value_types import Split
from stagewise.errors import StagewiseError, needs_extra
from stagewise.evaluation.batches import batches_of, inputs_and_target, named_tensors
from stagewise.evaluation.restoring import RestoredStage, StageFiles
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.training.lightning.internals import has_batch_hooks
from stagewise.training.model.shared_module import call_model
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.process_state import process_state_restored

with needs_extra("Exporting to ONNX", "onnx"):
    import onnxruntime

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""Relative to an output's largest absolute value, or to 1 if that is smaller."""
_TRACED_BATCH_SIZE = 3
_CHECKED_BATCH_SIZES = (1, 5)


class _Flat(nn.Module):
    """Wraps a model so that tensors go in and tensors come out, whatever it takes and returns."""

    def __init__(self, model: nn.Module, names: list[str] | None) -> None:
        super().__init__()
        self.model = model
        self.names = names  # of its keyword arguments; None if it takes one tensor

    def named(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        inputs = tensors[0] if self.names is None else dict(zip(self.names, tensors, strict=True))
        return dict(named_tensors(call_model(self.model, inputs), "output"))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(tensors).values())


@process_state_restored()
def export_onnx(job: JobContext) -> None:
    stage, path = job.stage, job.output
    restored = RestoredStage(stage, StageFiles.of(job), ProcessGroup(), "32-true")
    restored.set_up()
    split: Split = "validation" if stage.settings.has_split("validation") else "training"
    provider = restored.provider_of(split)
    restored.finish(provider, split)
    model = restored.model
    (batch, *_) = batches_of(restored, split, provider, 1)
    if has_batch_hooks(restored.module, restored.providers.datamodule):
        log.warning("model.onnx takes its inputs after the batch hooks. `stagewise predict` applies the hooks.")
    inputs = inputs_and_target(batch)[0]
    named = dict(inputs) if isinstance(inputs, Mapping) else {"input": inputs}
    if not all(isinstance(tensor, Tensor) for tensor in named.values()):
        raise StagewiseError("ONNX export needs inputs that are a tensor, or a mapping of tensors.")
    flat = _Flat(model, list(named) if isinstance(inputs, Mapping) else None).eval()

    def sample(size: int) -> tuple[Tensor, ...]:
        return tuple(tensor[torch.arange(size) % len(tensor)] for tensor in named.values())

    with torch.no_grad(), atomic.replacing(path) as temporary:
        _trace(flat, sample(_TRACED_BATCH_SIZE), list(named), stage).save(temporary, external_data=False)
        run = onnx_runner(temporary)
        worst = max(
            _difference(flat.named(sample(size)), run, dict(zip(named, sample(size), strict=True)))
            for size in _CHECKED_BATCH_SIZES
        )
    log.info(
        "Wrote %s. At batch sizes %d and %d, onnxruntime is within %.1e of PyTorch.", path, *_CHECKED_BATCH_SIZES, worst
    )


def _trace(flat: _Flat, example: tuple[Tensor, ...], names: list[str], stage: Stage) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    try:
        with warnings.catch_warnings(action="ignore"):  # about the exporter's internals
            return torch.onnx.export(
                flat,
                example,
                dynamo=True,
                input_names=names,
                output_names=list(flat.named(example)),
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                opset_version=stage.settings.export.opset,
                optimize=stage.settings.export.optimize,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:500]
        raise StagewiseError(f"PyTorch cannot export this model to ONNX with a dynamic batch size: {cause}") from None


def onnx_runner(path: Path) -> Callable[[Any], dict[str, Tensor]]:
    """A function from a model's inputs to its outputs by name, computed by onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(inputs: Any) -> dict[str, Tensor]:
        named = inputs if isinstance(inputs, Mapping) else {"input": inputs}
        outputs = session.run(None, {entry.name: named[entry.name].numpy() for entry in session.get_inputs()})
        return {entry.name: torch.tensor(value) for entry, value in zip(session.get_outputs(), outputs, strict=True)}

    return run


def _difference(
    expected: dict[str, Tensor], run: Callable[[Any], dict[str, Tensor]], inputs: dict[str, Tensor]
) -> float:
    """The largest difference between onnxruntime's outputs and PyTorch's. Raises if it is beyond the tolerance."""
    size, worst = len(next(iter(inputs.values()))), 0.0
    try:
        found = run(inputs)
    except Exception as error:
        raise StagewiseError(f"onnxruntime cannot run the export at batch size {size}: {error}") from None
    for (name, wanted), got in zip(expected.items(), found.values(), strict=True):
        difference = float((got.double() - wanted.double()).abs().max()) if got.shape == wanted.shape else float("inf")
        if not difference <= TOLERANCE * max(1, float(wanted.abs().max())):
            raise StagewiseError(
                f"At batch size {size}, onnxruntime's {name} differs from PyTorch's by {difference:.3g}, so no file "
                "was written. Look for randomness, or a branch that depends on the input, in the model's forward."
            )
        worst = max(worst, difference)
    return worst
