"""A model's predictions as a table: for a split, or for new input."""

import csv
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection

from stagewise.checkpoints.codec import decode
from stagewise.config.debug_mode import BATCHES
from stagewise.config.instantiate import build
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import SPLITS
from stagewise.config.tree import TARGET
from stagewise.data.prepared import Prepared
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.rows import Samples
from stagewise.data.tabular.tables import TABLE, Table, TableLayout
from stagewise.errors import StagewiseError, needs_extra
from stagewise.evaluation.batches import batches_of, inputs_and_target, named_tensors
from stagewise.evaluation.restoring import RestoredStage, StageFiles
from stagewise.evaluation.trained_model import MODEL, open_folder, restore_without_split
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.links import link_outputs, output_file
from stagewise.store.metrics_table import as_text
from stagewise.training.lightning.stage_trainer import apply_batch_hooks, has_batch_hooks
from stagewise.training.model.shared_module import call
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.weights.loading.loader import read_weights

log = logging.getLogger(__name__)

MAX_COLUMNS = 16_384
Columns = dict[str, list[Any]]


def predict_split(stage: Stage, name: str) -> None:
    settings, split = stage.settings, next(split for split in SPLITS if split == name)
    restored = RestoredStage(stage, StageFiles.of(stage), ProcessGroup.alone(settings), "32-true")
    restored.set_up()
    provider = restored.provider_of(split)
    restored.finish(provider, split)
    model, blocks = restored.model, restored.files.blocks
    own_step = isinstance(model, LightningModule) and is_overridden("predict_step", model)
    table = provider.dataset if isinstance(provider, Prepared) else provider
    lines = iter(table.lines.tolist()) if isinstance(table, Table) else None

    def parts() -> Iterator[Columns]:
        for number, batch in enumerate(batches_of(restored, split, provider, BATCHES if settings.debug else None)):
            inputs, target = inputs_and_target(batch)
            output = model.predict_step(batch, number) if own_step else call(model, inputs)  # type: ignore[operator]
            target = move_data_to_device(target, "cpu")
            truth = blocks.original(target) if blocks else _flat(target, "target")
            yield {
                **({"line": list(itertools.islice(lines, len(target)))} if lines else {}),
                **_columns(move_data_to_device(output, "cpu"), blocks),
                **{f"true_{k}" if blocks else k: v for k, v in truth.items()},
            }

    path = output_file(stage, f"predictions-{split}")
    with atomic.replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        count = write_table(parts(), file)
    link_outputs(stage)
    log.info("Wrote %d predictions to %s.", count, path)


def predict_file(model_path: Path, input_path: Path) -> Iterator[Columns]:
    """`model_path` is a stage's folder, or the model.safetensors or model.onnx in it."""
    model_path = model_path / MODEL if model_path.is_dir() else model_path
    is_onnx = model_path.suffix == ".onnx"
    if is_onnx and not model_path.is_file():
        raise StagewiseError(f"{model_path} does not exist. Name a finished stage's folder, or its model's file.")
    has_checkpoint = model_path.with_name("checkpoint.ckpt").is_file()
    stage, files = open_folder(model_path.parent, MODEL if is_onnx and has_checkpoint else model_path.name)
    settings, blocks = stage.settings, files.blocks
    inputs = _read_inputs(input_path, settings, files)
    with torch.inference_mode(False):  # the caller writes the table within it
        run = _runner(stage, files, model_path if is_onnx else None)
    size = settings.test.batch_size or settings.loader.micro_batch_size or settings.loader.batch_size or 1
    for start in range(0, len(next(named_tensors(inputs, ""))[1]), size):
        try:
            output = run(
                apply_to_collection(inputs, torch.Tensor, torch.Tensor.__getitem__, slice(start, start + size))
            )
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for _, tensor in named_tensors(inputs, ""))
            raise StagewiseError(f"The model does not take {input_path}, of shape {shapes}: {error}") from None
        yield _columns(output, blocks)


def _runner(stage: Stage, files: StageFiles, onnx: Path | None) -> Callable[[Any], Any]:
    """From inputs, as a loader would give them, to the model's output."""
    if onnx and not files.section.get("has_batch_hooks"):
        return _onnx_model(onnx)
    restored = restore_without_split(stage, files, "32-true", needs_batch_hooks=True)
    run = _onnx_model(onnx) if onnx else partial(call, restored.model)
    if not has_batch_hooks(restored.module, restored.splits.datamodule):
        return run
    probe = files.probe()
    blank = decode(probe.blank_batch) if probe and probe.blank_batch is not None else [None, torch.zeros(1)]
    return lambda inputs: run(_after_batch_hooks(restored, inputs, blank))


def _after_batch_hooks(restored: RestoredStage, inputs: Any, blank: Any) -> Any:
    """The hooks take a whole batch, so zeros stand in for its targets."""
    count = len(next(named_tensors(inputs, ""))[1])
    filled = apply_to_collection(
        blank, torch.Tensor, lambda own: own.expand(count, *own.shape[1:]).clone() if own.ndim else own
    )
    if isinstance(filled, list | tuple):
        batch: Any = [inputs, *filled[1:]]
    else:
        batch = {**filled, **inputs} if isinstance(filled, Mapping) else inputs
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
            raise StagewiseError(f"{path} is no array of numbers: {error}") from None
        return blocks.inputs(Samples([(row, 0) for row in tensor])) if blocks else tensor
    data = settings.split("training") or {}
    own = data if data.get(TARGET) == TABLE else {}
    table = Table(str(path), **{key: own[key] for key in ("gaps",) if key in own})
    training = files.table or _layout_of(own)
    if training:
        table.read_like(training)
    if blocks:
        return blocks.inputs(table)
    if training and any(map(table.find, training.names)):
        names = training.names
    else:
        names = [name for name in table.names if name not in np.atleast_1d(own.get("target", []))]
        if own:
            log.warning("The columns of %s cannot be matched to training's by name. They go in as they stand.", path)
    return torch.tensor(table.matrix(names, dict.fromkeys(names, "number"))).float()


def _layout_of(spec: dict[str, Any]) -> TableLayout | None:
    """For a stage that has recorded none: that of its training table, if it is here."""
    with suppress(StagewiseError):
        return build(spec).layout() if spec else None
    return None


def _onnx_model(path: Path) -> Callable[[Any], Any]:
    with needs_extra("Running an ONNX model", "onnx"):
        from stagewise.evaluation.onnx_export import runner
    run = runner(path)
    return lambda inputs: outputs if len(outputs := run(inputs)) > 1 else next(iter(outputs.values()))


def _columns(output: Any, blocks: Blocks | None) -> Columns:
    return blocks.predictions(output) if blocks and isinstance(output, torch.Tensor) else _flat(output, "output")


def _flat(value: Any, name: str) -> Columns:
    columns = {}
    for key, tensor in ((key, tensor) for key, tensor in named_tensors(value, name) if tensor.ndim):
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
    """Returns the number of rows."""
    writer, count, names = csv.writer(file, lineterminator="\n"), 0, None
    for columns in parts:
        if names is None:
            writer.writerow(map(as_text, names := list(columns)))
        if list(columns) != names:
            raise StagewiseError("The model's outputs change their shape from batch to batch, so they make no table.")
        for row in zip(*columns.values(), strict=True):
            writer.writerow(as_text(cell) if isinstance(cell, str) else _number(cell) for cell in row)
            count += 1
    return count


def _number(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return int(value) if value.is_integer() and abs(value) < 2**53 else f"{value:.9g}"
