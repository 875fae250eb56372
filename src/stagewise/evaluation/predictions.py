"""A model's predictions as a table: for a split, or for new input."""

import csv
import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection

from stagewise.checkpoints.codec import decode
from stagewise.config.debug_mode import BATCHES
from stagewise.config.instantiate import build
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Split, as_split
from stagewise.config.tree import TARGET
from stagewise.data.prepared import Prepared
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.rows import Samples
from stagewise.data.tabular.tables import GAPS, TABLE, Table, TableLayout
from stagewise.errors import StagewiseError, needs_extra, some_of
from stagewise.evaluation.batches import batches_of, inputs_and_target, named_tensors
from stagewise.evaluation.restoring import RestoredStage, StageFiles
from stagewise.evaluation.trained_model import MODEL, open_folder, restore_without_split
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.store.metrics_table import as_text
from stagewise.training.lightning.internals import apply_batch_hooks, has_batch_hooks, overrides
from stagewise.training.model.shared_module import call_model
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.process_state import process_state_restored
from stagewise.weights.loading.loader import read_weights

log = logging.getLogger(__name__)

MAX_COLUMNS = 16_384
Columns = dict[str, list[Any]]


@process_state_restored()
def predict_split(job: JobContext) -> None:
    """Write a row for each sample of the split that the job's argument names."""
    split = as_split(job.argument)
    restored = RestoredStage(job.stage, StageFiles.of(job), ProcessGroup.alone(job.stage.settings), "32-true")
    restored.set_up()
    provider = restored.provider_of(split)
    restored.finish(provider, split)
    with atomic.replacing(job.output) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        count = write_table(_predict_batches(restored, split, provider), file)
    log.info("Wrote %d predictions to %s.", count, job.output)


def _predict_batches(restored: RestoredStage, split: Split, provider: Any) -> Iterator[Columns]:
    """Yield each batch's columns: the line numbers (for a table), the predictions and the targets."""
    model, blocks = restored.model, restored.files.blocks
    dataset = provider.dataset if isinstance(provider, Prepared) else provider
    lines = iter(dataset.lines.tolist()) if isinstance(dataset, Table) else None
    limit = BATCHES if restored.stage.settings.debug else None
    for number, batch in enumerate(batches_of(restored, split, provider, limit)):
        inputs, target = inputs_and_target(batch)
        if isinstance(model, LightningModule) and overrides(model, "predict_step"):
            output = model.predict_step(batch, number)
        else:
            output = call_model(model, inputs)
        target = move_data_to_device(target, "cpu")
        columns: Columns = {"line": list(itertools.islice(lines, len(target)))} if lines else {}
        columns.update(_columns(move_data_to_device(output, "cpu"), blocks))
        if blocks:
            columns.update({f"true_{name}": values for name, values in blocks.original(target).items()})
        else:
            columns.update(_flat(target, "target"))
        yield columns


def predict_file(model_path: Path, input_path: Path) -> Iterator[Columns]:
    """Predict for the rows of a file. `model_path` is a stage's folder, or its safetensors or ONNX file."""
    model_path = model_path / MODEL if model_path.is_dir() else model_path
    is_onnx = model_path.suffix == ".onnx"
    if is_onnx and not model_path.is_file():
        raise StagewiseError(f"{model_path} does not exist. Name a finished stage's folder, or its model's file.")
    has_checkpoint = model_path.with_name("checkpoint.ckpt").is_file()
    stage, files = open_folder(model_path.parent, MODEL if is_onnx and has_checkpoint else model_path.name)
    settings, blocks = stage.settings, files.blocks
    inputs = _read_inputs(input_path, settings, files)
    with torch.inference_mode(False):  # `write_table` consumes this generator in inference mode
        run = _load_predictor(stage, files, model_path if is_onnx else None)
    size = settings.test.batch_size or settings.loader.micro_batch_size or settings.batch_size or 1
    for start in range(0, _count_samples(inputs), size):
        batch = apply_to_collection(inputs, torch.Tensor, operator.itemgetter(slice(start, start + size)))
        try:
            output = run(batch)
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for _, tensor in named_tensors(inputs, ""))
            raise StagewiseError(f"The model does not take {input_path}, of shape {shapes}: {error}") from None
        yield _columns(output, blocks)


def _load_predictor(stage: Stage, files: StageFiles, onnx: Path | None) -> Callable[[Any], Any]:
    """A function from inputs, as a loader would give them, to the model's output."""
    if onnx and not files.has_batch_hooks:
        return _onnx_model(onnx)
    restored = restore_without_split(stage, files, "32-true", needs_batch_hooks=True)
    run = _onnx_model(onnx) if onnx else partial(call_model, restored.model)
    if not has_batch_hooks(restored.module, restored.providers.datamodule):
        return run
    probe = files.probe()
    blank = decode(probe.blank_batch) if probe and probe.blank_batch is not None else [None, torch.zeros(1)]
    return lambda inputs: run(_after_batch_hooks(restored, inputs, blank))


def _count_samples(inputs: Any) -> int:
    _, first = next(named_tensors(inputs, ""))
    return len(first)


def _after_batch_hooks(restored: RestoredStage, inputs: Any, blank: Any) -> Any:
    """Apply the batch hooks to the inputs. The hooks take a whole batch, so zeros fill in for the targets."""
    count = _count_samples(inputs)

    def repeated(sample: torch.Tensor) -> torch.Tensor:
        return sample.expand(count, *sample.shape[1:]).clone() if sample.ndim else sample

    filled = apply_to_collection(blank, torch.Tensor, repeated)
    batch = inputs
    if isinstance(filled, list | tuple):
        batch = [inputs, *filled[1:]]
    elif isinstance(filled, Mapping):
        batch = {**filled, **inputs}
    return inputs_and_target(apply_batch_hooks(restored.trainer, batch))[0]


def _read_inputs(path: Path, settings: Settings, files: StageFiles) -> Any:
    blocks = files.blocks
    if not path.is_file():
        raise StagewiseError(f"{path} does not exist.")
    if path.suffix == ".safetensors":
        tensors = read_weights(path, "")
        return tensors if len(tensors) > 1 else next(iter(tensors.values()))
    if path.suffix == ".npy":
        try:
            array = np.atleast_1d(np.load(path, allow_pickle=False))
            tensor = torch.tensor(array.astype(np.float32) if array.dtype.kind == "f" else array)
        except (ValueError, TypeError, EOFError) as error:
            raise StagewiseError(f"{path} is not an array of numbers: {error}") from None
        return blocks.inputs(Samples([(row, 0) for row in tensor])) if blocks else tensor
    return _read_table(path, settings, files)


def _read_table(path: Path, settings: Settings, files: StageFiles) -> Any:
    """Read a table as the training table was read, if the stage had one."""
    data = settings.split("training") or {}
    spec = data if data.get(TARGET) == TABLE else {}
    table = Table(str(path), gaps=spec.get("gaps", GAPS))
    training = files.table or _layout_of(spec)
    if training:
        table.read_like(training)
    if files.blocks:
        return files.blocks.inputs(table)
    if training and any(map(table.find, training.names)):
        names = training.names
    else:
        names = [name for name in table.names if name not in np.atleast_1d(spec.get("target", []))]
        if spec:
            expected = f" Use the same names: {some_of(training.names)}." if training else ""
            raise StagewiseError(
                f"The columns of {path} cannot be matched to the training table's by name.{expected} To give the "
                "model's inputs by their position, save them as .npy."
            )
    return torch.tensor(table.matrix(names, dict.fromkeys(names, "number"))).float()


def _layout_of(spec: dict[str, Any]) -> TableLayout | None:
    """Read the training table's layout, if the file is available, for a stage that has not recorded it."""
    with suppress(StagewiseError):
        return build(spec).layout() if spec else None
    return None


def _onnx_model(path: Path) -> Callable[[Any], Any]:
    with needs_extra("Running an ONNX model", "onnx"):
        from stagewise.evaluation.onnx_export import onnx_runner
    run = onnx_runner(path)

    def predict(inputs: Any) -> Any:
        outputs = run(inputs)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    return predict


def _columns(output: Any, blocks: Blocks | None) -> Columns:
    return blocks.predictions(output) if blocks and isinstance(output, torch.Tensor) else _flat(output, "output")


def _flat(value: Any, name: str) -> Columns:
    """Flatten each tensor into one column per value of a sample."""
    columns = {}
    for key, tensor in named_tensors(value, name):
        if tensor.ndim == 0:  # a value of the whole batch, such as a loss
            continue
        rows = tensor.reshape(len(tensor), -1)
        if rows.shape[1] > MAX_COLUMNS:
            raise StagewiseError(
                f"{key} has {rows.shape[1]:,} values for each sample; a table's limit is {MAX_COLUMNS:,}."
            )
        columns.update(
            {f"{key}/{at}" if rows.shape[1] > 1 else key: column for at, column in enumerate(rows.T.tolist())}
        )
    return columns


@torch.inference_mode()
def write_table(parts: Iterable[Columns], file: TextIO) -> int:
    """Write batches of columns as CSV. Returns the number of rows."""
    writer, count, names = csv.writer(file, lineterminator="\n"), 0, None
    for columns in parts:
        if names is None:
            names = list(columns)
            writer.writerow(map(as_text, names))
        if list(columns) != names:
            raise StagewiseError("The model's outputs change their shape from batch to batch, and do not fit a table.")
        for row in zip(*columns.values(), strict=True):
            writer.writerow(as_text(cell) if isinstance(cell, str) else _number(cell) for cell in row)
            count += 1
    return count


def _number(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return int(value) if value.is_integer() and abs(value) < 2**53 else f"{value:.9g}"
