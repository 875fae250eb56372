"""Fitted preprocessing: from a dataset's columns to the model's tensors, and from its outputs back."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stagewise.config.instantiate import build
from stagewise.config.schema.consistency import TARGET_BLOCK
from stagewise.config.schema.sections import Block
from stagewise.data.tabular.rows import Rows, Samples
from stagewise.errors import StagewiseError, did_you_mean, some_of

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass
class _Fitted:
    """One fitted block. blocks.json stores these fields."""

    name: str
    columns: list[str]
    specs: list[dict[str, Any]]
    states: list[dict[str, Any]]

    def __post_init__(self) -> None:
        self.steps = [build(spec) for spec in self.specs]
        for step, state in zip(self.steps, self.states, strict=False):
            vars(step).update({name: from_json(value) for name, value in state.items()})

    def run(self, values: NDArray[Any], rows: Rows, *, fit: bool = False) -> NDArray[Any]:
        try:
            for step in self.steps:
                if fit:
                    self._fit(step, values)
                values = step.transform(values)
                values = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
            return values if values.dtype.kind in "iuf" else values.astype(np.float64)
        except (ValueError, TypeError) as error:
            cause = rows.describe_text(self.columns) or str(error).strip().splitlines()[0]
            raise StagewiseError(f"blocks.{self.name} does not give numbers. {cause}") from None

    def _fit(self, step: Any, values: NDArray[Any]) -> None:
        """Fit a step, and record the attributes that this has set or may have changed in place."""
        arguments = {
            name: value for name, value in vars(step).items() if not isinstance(value, list | dict | set | np.ndarray)
        }
        step.fit(values)
        fitted = {
            name: value for name, value in vars(step).items() if name not in arguments or arguments[name] is not value
        }
        where = f"blocks.{self.name}: {type(step).__name__}"
        self.states.append({name: to_json(value, f"{where}.{name}") for name, value in fitted.items()})


class Blocks:
    """A stage's fitted blocks, including the target's."""

    def __init__(self, blocks: list[_Fitted], kinds: dict[str, str], sizes: dict[str, Any]) -> None:
        self.blocks = blocks
        self.kinds = kinds  # for each column, "number" or "text"
        self.sizes = sizes  # for the model's arguments
        self.target_block = next(block for block in blocks if block.name == TARGET_BLOCK)

    @classmethod
    def fit(cls, settings: Mapping[str, Block], rows: Rows) -> Blocks:
        target = settings.get(TARGET_BLOCK) or Block()
        named = {name: block for name, block in sorted(settings.items()) if name != TARGET_BLOCK} or {"inputs": Block()}
        blocks = [_Fitted(name, columns, named[name].steps, []) for name, columns in _columns(named, rows).items()]
        fitted = cls([*blocks, _Fitted(TARGET_BLOCK, rows.target_names, target.steps, [])], rows.kinds, {})
        outputs = [block.run(rows.matrix(block.columns, rows.kinds), rows, fit=True) for block in blocks]
        targets = fitted.target_block.run(rows.targets(rows.kinds), rows, fit=True)
        fitted.inputs(rows)  # raises if values are still missing
        widths = [output.shape[1] for block, output in zip(blocks, outputs, strict=True) if not _embedding_sizes(block)]
        target_width = targets.reshape(len(targets), -1).shape[1]
        fitted.sizes = {
            "in_features": sum(widths),
            "out_features": target_width if fitted.classes is None else len(fitted.classes),
            "categories": [count for block in blocks for count in _embedding_sizes(block)],
        }
        return fitted

    @classmethod
    def load(cls, path: Path) -> Blocks:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise StagewiseError(f"{path} was written by a newer Stagewise. Upgrade to use it.")
            return cls([_Fitted(**block) for block in stored["blocks"]], stored["kinds"], stored["sizes"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StagewiseError(f"{path} is missing or damaged ({error}).") from None

    def text(self) -> str:
        blocks = [{key: getattr(block, key) for key in ("name", "columns", "specs", "states")} for block in self.blocks]
        stored = {"format": FORMAT, "sizes": self.sizes, "kinds": self.kinds, "blocks": blocks}
        return json.dumps(stored, ensure_ascii=False) + "\n"

    @property
    def classes(self) -> Any:
        return getattr(self.target_block.steps[-1], "classes_", None) if self.target_block.steps else None

    def inputs(self, rows: Rows) -> torch.Tensor | dict[str, torch.Tensor]:
        """Return one tensor, or a dict of `numbers` and `categories` if any block feeds an embedding."""
        numbers: list[Any] = []
        categories: list[Any] = []
        for block in self.blocks:
            if block is self.target_block:
                continue
            values = block.run(rows.matrix(block.columns, self.kinds), rows)
            if not np.isfinite(values).all():
                raise StagewiseError(
                    f"blocks.{block.name} leaves missing values in {some_of(block.columns)}. "
                    "Add sklearn.impute.SimpleImputer as its first step."
                )
            if _embedding_sizes(block):
                categories.append(values)
            else:
                numbers.append(values)
        if not numbers:
            numbers.append(np.empty((len(categories[0]), 0)))
        joined = torch.tensor(np.hstack(numbers), dtype=torch.float32)
        if categories:
            return {"numbers": joined, "categories": torch.tensor(np.hstack(categories), dtype=torch.int64)}
        shape = rows.shape if isinstance(rows, Samples) else None
        return joined.reshape(-1, *shape) if shape and np.prod(shape) == joined.shape[1] else joined

    def targets(self, rows: Rows) -> torch.Tensor:
        if isinstance(rows, Samples) and not self.target_block.steps:
            return torch.stack([torch.as_tensor(sample[1]) for sample in rows.samples])
        values = self.target_block.run(rows.targets(self.kinds), rows)
        return torch.tensor(values, dtype=torch.float32 if self.classes is None else torch.int64)

    def original(self, targets: torch.Tensor) -> dict[str, list[Any]]:
        """Convert class indices or scaled values back to the original target columns."""
        values = targets.numpy() if self.classes is not None else targets.double().reshape(len(targets), -1).numpy()
        for step in reversed(self.target_block.steps):
            if not hasattr(step, "inverse_transform"):
                raise StagewiseError(f"blocks.target: {type(step).__name__} needs inverse_transform for predictions.")
            values = step.inverse_transform(values)
        columns = np.asarray(values).reshape(len(targets), -1).T.tolist()
        names = self.target_block.columns
        if len(names) != len(columns):
            names = [f"{names[0]}/{number}" for number in range(len(columns))]
        return dict(zip(names, columns, strict=True))

    def predictions(self, output: torch.Tensor) -> dict[str, list[Any]]:
        """The model's output as columns: the target's values, or the likeliest class and its probability."""
        if self.classes is None:
            return self.original(output)
        best = output.float().softmax(dim=1).max(dim=1)
        return {**self.original(best.indices), "probability": best.values.tolist()}


def _embedding_sizes(block: _Fitted) -> list[int]:
    """Return the number of rows of each embedding table, if the block outputs category indices."""
    return list(getattr(block.steps[-1], "sizes_", ())) if block.steps else []


def _matching_columns(pattern: str, names: list[str]) -> list[str]:
    """Return the names that match the pattern, ignoring case only if nothing matches exactly."""
    if pattern in names:
        return [pattern]
    exact = [name for name in names if fnmatchcase(name, pattern)]
    folded = pattern.casefold()
    return exact or [name for name in names if name.casefold() == folded or fnmatchcase(name.casefold(), folded)]


def _columns(blocks: Mapping[str, Block], rows: Rows) -> dict[str, list[str]]:
    """Return each block's columns. One block may name no columns, and then takes the remaining ones."""
    chosen: dict[str, list[str]] = {}
    for name, block in blocks.items():
        for pattern in block.columns or ():
            found = _matching_columns(pattern, rows.names)
            if not found:
                hint = did_you_mean(pattern, rows.names) or f" They are: {some_of(rows.names)}."
                raise StagewiseError(f'blocks.{name}.columns has "{pattern}", which matches no input column.{hint}')
            chosen.setdefault(name, []).extend(found)
    rest = [name for name in rows.names if not any(name in columns for columns in chosen.values())]
    without_columns = [name for name in blocks if name not in chosen]
    if len(without_columns) > 1 or (without_columns and not rest):
        raise StagewiseError(f"blocks.{without_columns[-1]} names no columns, and no others are left for it.")
    if rest and not without_columns:
        log.info("No block takes these columns, so the model does not see them: %s.", some_of(rest))
    return {name: chosen.get(name, rest) for name in blocks}


def to_json(value: Any, where: str) -> Any:
    """Encode the value for JSON. Anything but a list or simple value becomes a dict whose first key names its type."""
    if isinstance(value, np.generic):
        return {"scalar": to_json(value.item(), where), "dtype": value.dtype.str}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufUO":
        return {"array": to_json(value.ravel().tolist(), where), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.dtype):
        return {"dtype": value.str}
    if isinstance(value, list):
        return [to_json(item, where) for item in value]
    if isinstance(value, dict):
        return {"dict": [[to_json(key, where), to_json(item, where)] for key, item in value.items()]}
    if isinstance(value, tuple | set):
        return {"tuple" if isinstance(value, tuple) else "set": to_json(list(value), where)}
    raise StagewiseError(
        f"{where} is a {type(value).__name__}, which cannot be stored without pickle. "
        "A step may keep numbers, text, arrays, and lists and dicts of them."
    )


def from_json(value: Any) -> Any:
    """Undo `to_json`."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = next(iter(value))
    inner = from_json(value[kind])
    if kind == "array":
        array = np.empty(len(inner), dtype=value["dtype"])
        array[:] = inner
        return array.reshape(value["shape"])
    if kind == "scalar":
        return np.dtype(value["dtype"]).type(inner)
    makers: dict[str, Any] = {"float": float, "dtype": np.dtype, "dict": dict, "tuple": tuple, "set": set}
    return makers[kind](inner)
