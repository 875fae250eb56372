"""A CSV or Parquet file as a dataset."""

from __future__ import annotations

import copy
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from stagewise.data.csv_files import read_csv
from stagewise.errors import StagewiseError, did_you_mean, needs_extra, some_of

GAPS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} \u00a0\u202f'][0-9]{{3}})+)"  # 007 is a code
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Table(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Each row is a sample: its other columns as inputs, and its `target`."""

    def __init__(
        self,
        path: str,
        target: str | Sequence[str] = (),
        delimiter: str | None = None,
        decimal: str | None = None,
        gaps: Sequence[str] = GAPS,
    ) -> None:
        self.path = Path(path).expanduser()
        if decimal not in (None, *_NUMBERS) or len(delimiter or ",") != 1:
            raise StagewiseError('A Table\'s decimal is "." or ",", and its delimiter is one character.')
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise StagewiseError(f"{path} cannot be read: {error.strerror}.") from None
        if data.startswith(b"PAR1"):
            columns, decimal = _read_parquet(self.path), decimal or "."
            self.lines = np.arange(1, 1 + len(next(iter(columns.values()), ())))
            self.usual_decimal = "."
        else:
            cells = read_csv(self.path, data, delimiter)
            columns, self.lines = cells.columns, np.array(cells.lines)
            self.usual_decimal = _usual_decimal(columns, cells.delimiter)
        missing = {"", *map(str, gaps)}
        self.cells = {
            _normal(name): np.array([None if cell in missing else _normal(cell) for cell in column], dtype=object)
            for name, column in columns.items()
        }
        self.decimals = {name: decimal or self._decimal_of(name) for name in self.cells}
        self.kinds = {name: "text" if self._first_text(name) is not None else "number" for name in self.cells}
        self.target_names = [_normal(str(name)) for name in ([target] if isinstance(target, str | int) else target)]
        self.names = [name for name in self.cells if name not in self.target_names]
        self._require(self.target_names)

    def _decimal_of(self, name: str) -> str:
        present = set(self.cells[name]) - {None}
        fits = [mark for mark, pattern in _NUMBERS.items() if all(map(pattern.fullmatch, present))]
        return fits[0] if len(fits) == 1 else self.usual_decimal

    def _first_text(self, name: str) -> int | None:
        pattern = _NUMBERS[self.decimals[name]]
        return next((at for at, cell in enumerate(self.cells[name]) if cell and not pattern.fullmatch(cell)), None)

    def _require(self, names: Sequence[str]) -> None:
        for name in (name for name in names if name not in self.cells):
            hint = did_you_mean(name, self.cells) or f" It has: {some_of(self.cells)}."
            raise StagewiseError(f'{self.path} has no column "{name}".{hint}')

    def describe_text(self, names: Sequence[str]) -> str:
        """Where the first of these columns that is not all numbers shows that."""
        for name in names:
            if (at := self._first_text(name)) is not None:
                return (
                    f'{self.path}:{self.lines[at]}: "{name}" holds "{self.cells[name][at][:60]}", which is no number.'
                )
        return ""

    def matrix(self, names: Sequence[str], kinds: Mapping[str, str]) -> NDArray[Any]:
        """Rows by columns, with NaN for a gap: floats, or objects if a column is text."""
        self._require(names)
        numeric = [name for name in names if kinds[name] == "number"]
        if problem := self.describe_text(numeric):
            raise StagewiseError(problem)
        matrix = np.empty((len(self), len(names)), dtype=np.float64 if len(numeric) == len(names) else object)
        for at, name in enumerate(names):
            read = functools.partial(_number, decimal=self.decimals[name]) if name in numeric else str
            matrix[:, at] = [np.nan if cell is None else read(cell) for cell in self.cells[name]]
        return matrix

    def targets(self, kinds: Mapping[str, str]) -> NDArray[Any]:
        if not self.target_names:
            raise StagewiseError(f"The table {self.path} has no target. Name its column, as in target: species.")
        for name in self.target_names:
            for line in self.lines[[cell is None for cell in self.cells[name]]][:1]:
                raise StagewiseError(f'{self.path}:{line}: the target "{name}" is missing. Remove such rows.')
        return self.matrix(self.target_names, kinds)

    def take(self, rows: Sequence[int]) -> Table:
        part = copy.copy(self)
        part.cells, part.lines = {name: cells[rows] for name, cells in self.cells.items()}, self.lines[rows]
        return part

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        if problem := self.describe_text(list(self.cells)):
            raise StagewiseError(f"{problem} Text needs `blocks`, with stagewise.OneHot or stagewise.Labels.")
        inputs = self.matrix(self.names, self.kinds)
        for row, column in np.argwhere(np.isnan(inputs))[:1]:
            raise StagewiseError(
                f'{self.path}:{self.lines[row]}: "{self.names[column]}" has a gap. Fill it with `blocks`.'
            )
        return torch.tensor(inputs).float(), torch.tensor(self.targets(self.kinds)).float()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._tensors[0][index], self._tensors[1][index]


def _normal(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _number(cell: str, decimal: str) -> float:
    return float(re.sub(rf"[^0-9eE+\-{decimal}]", "", cell.replace("\u2212", "-")).replace(",", "."))


def _usual_decimal(columns: Mapping[str, list[str]], delimiter: str) -> str:
    """For a column in which 1,234 could be either: what the other cells show, or else the delimiter."""
    cells = {cell for column in columns.values() for cell in column[:1000]}
    points, commas = ({cell for cell in cells if pattern.fullmatch(cell)} for pattern in _NUMBERS.values())
    if len(points - commas) != len(commas - points):
        return "." if len(points - commas) > len(commas - points) else ","
    return "," if delimiter == ";" and any("," in cell for cell in commas) else "."


def _read_parquet(path: Path) -> dict[str, list[str]]:
    with needs_extra("Reading Parquet", "tables"):
        from pyarrow import ArrowException, parquet
    try:
        table = parquet.read_table(path)
    except (ArrowException, OSError) as error:
        raise StagewiseError(f"{path} is no whole Parquet file: {error}") from None
    return {
        name: ["" if value is None else str(value).strip() for value in table[name].to_pylist()]
        for name in table.column_names
        if not name.startswith("__index_level_")
    }
