"""A CSV or Parquet file as a dataset."""

from __future__ import annotations

import copy
import functools
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from stagewise.data.tabular.columns import NUMBERS, Column, Columns, NumberColumn, TextColumn, normal
from stagewise.data.tabular.csv_files import read_csv, read_head
from stagewise.data.tabular.regular_csv import read_regular
from stagewise.errors import StagewiseError, did_you_mean, some_of

log = logging.getLogger(__name__)

TABLE = "stagewise.Table"
GAPS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A")
_ROWS_IN_CACHE = 2048  # a whole column at a time would touch all of a large matrix for each
OTHER_MARK = {".": ",", ",": "."}


@dataclass(frozen=True)
class TableLayout:
    """How a model's training table was read. Checkpoints store these fields."""

    names: list[str]  # the input columns, in the order in which the model takes them
    decimals: dict[str, str]
    decimal_was_given: bool


class Table(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A dataset with one sample per row: the `target` columns are its target, and the other columns its inputs."""

    def __init__(
        self,
        path: str,
        target: str | Sequence[str] = (),
        delimiter: str | None = None,
        decimal: str | None = None,
        gaps: Sequence[str] = GAPS,
    ) -> None:
        self.path = Path(path).expanduser()
        if decimal not in (None, *NUMBERS) or len(delimiter or ",") != 1:
            raise StagewiseError('A Table\'s decimal is "." or ",", and its delimiter is one character.')
        missing = {"", *map(str, gaps)}
        try:
            if is_parquet(self.path):
                found, decimal = read_parquet(self.path, missing), decimal or "."
            else:
                found = CsvFile(self.path, delimiter, missing).columns()
        except OSError as error:
            raise StagewiseError(f"{path} cannot be read: {error.strerror}.") from None
        self.lines = found.lines
        self.found_delimiter = found.delimiter
        self.given_decimal = decimal
        self.columns = {normal(name): column for name, column in found.by_name.items()}
        self.target_names = [normal(str(name)) for name in ([target] if isinstance(target, str | int) else target)]
        as_asked = {self.column(name): name for name in self.target_names}
        self.columns = {as_asked.get(name, name): column for name, column in self.columns.items()}
        self.names = [name for name in self.columns if name not in self.target_names]
        self._read_numbers(None)
        for name in self.columns:
            if self.kinds[name] == "text":
                self._warn_of_other_spellings(name)

    @property
    def cells(self) -> dict[str, NDArray[Any]]:
        """The text of each column's cells, with None for a missing value."""
        return {name: column.cells for name, column in self.columns.items()}

    def layout(self) -> TableLayout:
        return TableLayout(list(self.names), dict(self.decimals), self.given_decimal is not None)

    def read_like(self, training: TableLayout) -> None:
        """Parse ambiguous numbers as the training table did, and use its column order if no column is missing."""
        self._read_numbers(training)
        if all(map(self.find, training.names)):
            self.names = [self.column(name) for name in training.names]

    def find(self, name: str) -> str | None:
        """Return the column with this name, or else its only case-insensitive match."""
        if name in self.columns:
            return name
        alike = [other for other in self.columns if other.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            hint = did_you_mean(name, self.columns) or f" It has: {some_of(self.columns)}."
            raise StagewiseError(f'{self.path} has no column "{name}".{hint}')
        return found

    def _read_numbers(self, training: TableLayout | None) -> None:
        """Decide each column's decimal mark, and so whether it holds numbers."""
        if self.given_decimal:
            self.decimals = dict.fromkeys(self.columns, self.given_decimal)
        else:
            usual = decimal_from_cells(self.columns.values())
            if usual is None and not (training and training.decimal_was_given):
                usual = decimal_from_delimiter(self.columns.values(), self.found_delimiter)
            as_trained = {self.find(name): mark for name, mark in training.decimals.items()} if training else {}
            self.decimals = {
                name: decimal_of_column(column, usual or as_trained.get(name, "."))
                for name, column in self.columns.items()
            }
        self.kinds = {name: "text" if self._first_text(name) is not None else "number" for name in self.columns}

    def _warn_of_other_spellings(self, name: str) -> None:
        first_seen: dict[str, str] = {}
        for line, cell in zip(self.lines.tolist(), self.columns[name].cells, strict=True):
            if cell and first_seen.setdefault(cell.casefold(), cell) != cell:
                log.warning(
                    '%s:%d: "%s" holds "%s" here and "%s" above. They are treated as two values. If they are the same, '
                    "spell them the same.",
                    self.path,
                    line,
                    name,
                    cell[:60],
                    first_seen[cell.casefold()][:60],
                )
                return

    def _first_text(self, name: str) -> int | None:
        """The first row in which the column holds something other than a number."""
        return self.columns[name].first_text(self.decimals[name])

    def describe_text(self, names: Sequence[str]) -> str:
        """Return a message that locates the first non-numeric cell in these columns, or "" if there is none."""
        for name in map(self.column, names):
            if (at := self._first_text(name)) is not None:
                cell = self.columns[name].cells[at]
                return f'{self.path}:{self.lines[at]}: "{name}" holds "{cell[:60]}", which is not a number.'
        return ""

    def matrix(self, names: Sequence[str], kinds: Mapping[str, str]) -> NDArray[Any]:
        """Return the columns as a matrix, with NaN for a missing value. The dtype is object if any column is text."""
        numeric = [self.column(name) for name in names if kinds[name] == "number"]
        if problem := self.describe_text(numeric):
            raise StagewiseError(problem)
        matrix = np.empty((len(self), len(names)), dtype=np.float64 if len(numeric) == len(names) else object)
        columns = [self._values(self.column(name), kinds[name]) for name in names]
        for start in range(0, len(self), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            for at, values in enumerate(columns):
                matrix[rows, at] = values[rows]
        return matrix

    def _values(self, name: str, kind: str) -> NDArray[Any]:
        column = self.columns[name]
        if kind == "number":
            return column.numbers(self.decimals[name])
        return np.where(column.gaps(), np.nan, column.cells)

    def targets(self, kinds: Mapping[str, str]) -> NDArray[Any]:
        if not self.target_names:
            raise StagewiseError(f"The table {self.path} has no target. Name its column, as in target: species.")
        for name in self.target_names:
            gap_lines = self.lines[self.columns[name].gaps()]
            if len(gap_lines):
                raise StagewiseError(f'{self.path}:{gap_lines[0]}: the target "{name}" is missing. Remove such rows.')
        return self.matrix(self.target_names, kinds)

    def take(self, rows: Sequence[int]) -> Table:
        part = copy.copy(self)
        part.columns = {name: column.take(rows) for name, column in self.columns.items()}
        part.lines = self.lines[rows]
        return part

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        if problem := self.describe_text([*self.names, *self.target_names]):
            raise StagewiseError(f"{problem} Text needs `blocks`, with stagewise.OneHot or stagewise.Labels.")
        inputs = self.matrix(self.names, self.kinds)
        if np.isnan(inputs).any():
            row, column = np.argwhere(np.isnan(inputs))[0]
            raise StagewiseError(
                f'{self.path}:{self.lines[row]}: "{self.names[column]}" has a missing value. Fill it with `blocks`.'
            )
        return torch.from_numpy(inputs).float(), torch.from_numpy(self.targets(self.kinds)).float()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._tensors[0][index], self._tensors[1][index]


def _cells_requiring(mark: str, columns: Collection[Column]) -> Iterator[str]:
    """Yield the distinct cells, among each column's first, that are numbers only with this decimal mark."""
    other, seen = OTHER_MARK[mark], set()
    for column in columns:
        for cell in () if column.is_plain(other) else column.first_cells():
            has_mark = cell and ("." in cell or "," in cell)
            if cell and has_mark and cell not in seen:
                seen.add(cell)
                if NUMBERS[mark].fullmatch(cell) and not NUMBERS[other].fullmatch(cell):
                    yield cell


def decimal_from_cells(columns: Collection[Column]) -> str | None:
    """Return the decimal mark that more of the cells require, or None for a tie."""
    for point, comma in itertools.zip_longest(_cells_requiring(".", columns), _cells_requiring(",", columns)):
        if point is None or comma is None:
            return "." if comma is None else ","
    return None


def decimal_from_delimiter(columns: Collection[Column], delimiter: str) -> str | None:
    cells = (cell for column in columns for cell in column.first_cells() if cell)
    if delimiter == ";" and any("," in cell and NUMBERS[","].fullmatch(cell) for cell in cells):
        return ","
    return "." if delimiter == "," and len(columns) > 1 else None


def decimal_of_column(column: Column, usual: str) -> str:
    """Return the `usual` decimal mark, unless all cells are numbers only with the other mark."""
    other = OTHER_MARK[usual]
    return other if column.first_text(usual) is not None and column.first_text(other) is None else usual


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


class CsvFile:
    """A CSV file. The slow parser runs at most once: if the file is small or irregular, or for its numbers' text."""

    def __init__(self, path: Path, delimiter: str | None, gaps: Collection[str]) -> None:
        self.path = path
        self.absolute = path.absolute()
        self.delimiter = delimiter
        self.gaps = gaps

    def columns(self) -> Columns:
        head = read_head(self.path, self.delimiter)
        return (head and read_regular(self.path, head, self.gaps, self._text)) or self._as_text

    @functools.cached_property
    def _as_text(self) -> Columns:
        cells = read_csv(self.path, self.absolute.read_bytes(), self.delimiter)
        by_name: dict[str, Column] = {name: TextColumn.of(texts, self.gaps) for name, texts in cells.columns.items()}
        return Columns(by_name, np.array(cells.lines), cells.delimiter)

    def _text(self, name: str) -> TextColumn:
        return TextColumn(self._as_text.by_name[name].cells)


def read_parquet(path: Path, gaps: Collection[str]) -> Columns:
    from pyarrow import parquet

    try:
        table = parquet.read_table(path)
    except (pa.ArrowException, OSError) as error:
        raise StagewiseError(f"{path} is not a valid Parquet file: {error}") from None
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    by_name = {name: _parquet_column(table[name], gaps) for name in names}
    return Columns(by_name, np.arange(1, 1 + (len(table) if names else 0)), ",")


def _parquet_column(stored: pa.ChunkedArray, gaps: Collection[str]) -> Column:
    is_whole = pa.types.is_integer(stored.type)
    if not (is_whole or stored.type in (pa.float32(), pa.float64())):
        return _parquet_text(stored, gaps)
    values = stored.cast(pa.float64(), safe=False).to_numpy()
    if np.isinf(values).any() or ("nan" not in gaps and np.isnan(values).sum() > stored.null_count):
        return _parquet_text(stored, gaps)
    for gap in gaps:  # such as -999
        with suppress(ValueError):
            if str(int(gap) if is_whole else float(gap)) == gap and (values == float(gap)).any():
                values = np.where(values == float(gap), np.nan, values)
    return NumberColumn(values, ".", functools.partial(_parquet_text, stored, gaps))


def _parquet_text(stored: pa.ChunkedArray, gaps: Collection[str]) -> TextColumn:
    return TextColumn.of(("" if value is None else str(value).strip() for value in stored.to_pylist()), gaps)
