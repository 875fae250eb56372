"""A CSV or Parquet file as a dataset."""

from __future__ import annotations

import copy
import functools
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from stagewise.data.tabular.csv_files import read_csv
from stagewise.errors import StagewiseError, did_you_mean, needs_extra, some_of

log = logging.getLogger(__name__)

TABLE = "stagewise.Table"
GAPS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} \u00a0\u202f'][0-9]{{3}})+)"  # 007 is a code
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


@dataclass(frozen=True)
class TableLayout:
    """How a model's training table was read. Checkpoints store these fields."""

    names: list[str]  # the input columns, in the order in which the model takes them
    decimals: dict[str, str]
    decimal_was_given: bool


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
            columns = _read_parquet(self.path)
            decimal = decimal or "."
            self.lines = np.arange(1, 1 + len(next(iter(columns.values()), ())))
            self.found_delimiter = ","
        else:
            cells = read_csv(self.path, data, delimiter)
            columns = cells.columns
            self.lines = np.array(cells.lines)
            self.found_delimiter = cells.delimiter
        self.given_decimal = decimal
        missing = {"", *map(str, gaps)}
        self.cells = {
            _normal(name): np.array([None if cell in missing else _normal(cell) for cell in column], dtype=object)
            for name, column in columns.items()
        }
        self.target_names = [_normal(str(name)) for name in ([target] if isinstance(target, str | int) else target)]
        as_asked = {self.column(name): name for name in self.target_names}
        self.cells = {as_asked.get(name, name): cells for name, cells in self.cells.items()}
        self.names = [name for name in self.cells if name not in self.target_names]
        self._read_numbers(None)
        for name in self.cells:
            if self.kinds[name] == "text":
                self._warn_of_other_spellings(name)

    def layout(self) -> TableLayout:
        return TableLayout(list(self.names), dict(self.decimals), self.given_decimal is not None)

    def read_like(self, training: TableLayout) -> None:
        """Read numbers that could mean either as training did, and take its columns in its order if all are here."""
        self._read_numbers(training)
        if all(map(self.find, training.names)):
            self.names = [self.column(name) for name in training.names]

    def find(self, name: str) -> str | None:
        """The column of that name; or else the only one that has it in other capitals."""
        alike = [name] if name in self.cells else [other for other in self.cells if other.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            hint = did_you_mean(name, self.cells) or f" It has: {some_of(self.cells)}."
            raise StagewiseError(f'{self.path} has no column "{name}".{hint}')
        return found

    def _read_numbers(self, training: TableLayout | None) -> None:
        """Decide each column's decimal mark, and so whether it holds numbers."""
        samples = {cell for cells in self.cells.values() for cell in cells[:1000] if cell}
        usual = _shown_decimal(samples)
        if usual is None and not (training and training.decimal_was_given):
            usual = _decimal_by_delimiter(samples, self.found_delimiter, len(self.cells))
        as_trained = {self.find(name): mark for name, mark in training.decimals.items()} if training else {}
        self.decimals = {
            name: self.given_decimal or self._only_decimal(name) or usual or as_trained.get(name, ".")
            for name in self.cells
        }
        self.kinds = {name: "text" if self._first_text(name) is not None else "number" for name in self.cells}

    def _only_decimal(self, name: str) -> str | None:
        """The decimal mark that fits all of the column's cells, if just one does."""
        present = set(self.cells[name]) - {None}
        fits = [mark for mark, pattern in _NUMBERS.items() if all(map(pattern.fullmatch, present))]
        return fits[0] if len(fits) == 1 else None

    def _warn_of_other_spellings(self, name: str) -> None:
        first_seen: dict[str, str] = {}
        for line, cell in zip(self.lines, self.cells[name], strict=True):
            if cell and first_seen.setdefault(cell.casefold(), cell) != cell:
                log.warning(
                    '%s:%d: "%s" holds "%s" here and "%s" above. They count as two values; if they are one, '
                    "spell them alike.",
                    self.path,
                    line,
                    name,
                    cell[:60],
                    first_seen[cell.casefold()][:60],
                )
                return

    def _first_text(self, name: str) -> int | None:
        """The first row in which the column holds something other than a number."""
        pattern = _NUMBERS[self.decimals[name]]
        return next((at for at, cell in enumerate(self.cells[name]) if cell and not pattern.fullmatch(cell)), None)

    def describe_text(self, names: Sequence[str]) -> str:
        """Where the first of these columns that is not all numbers shows that."""
        for name in map(self.column, names):
            if (at := self._first_text(name)) is not None:
                return (
                    f'{self.path}:{self.lines[at]}: "{name}" holds "{self.cells[name][at][:60]}", which is no number.'
                )
        return ""

    def matrix(self, names: Sequence[str], kinds: Mapping[str, str]) -> NDArray[Any]:
        """Rows by columns, with NaN for a gap: floats, or objects if a column is text."""
        numeric = [self.column(name) for name in names if kinds[name] == "number"]
        if problem := self.describe_text(numeric):
            raise StagewiseError(problem)
        matrix = np.empty((len(self), len(names)), dtype=np.float64 if len(numeric) == len(names) else object)
        for at, name in enumerate(map(self.column, names)):
            read = functools.partial(_number, decimal=self.decimals[name]) if name in numeric else str
            matrix[:, at] = [np.nan if cell is None else read(cell) for cell in self.cells[name]]
        return matrix

    def targets(self, kinds: Mapping[str, str]) -> NDArray[Any]:
        if not self.target_names:
            raise StagewiseError(f"The table {self.path} has no target. Name its column, as in target: species.")
        for name in self.target_names:
            gap_lines = self.lines[[cell is None for cell in self.cells[name]]]
            if len(gap_lines):
                raise StagewiseError(f'{self.path}:{gap_lines[0]}: the target "{name}" is missing. Remove such rows.')
        return self.matrix(self.target_names, kinds)

    def take(self, rows: Sequence[int]) -> Table:
        part = copy.copy(self)
        part.cells = {name: cells[rows] for name, cells in self.cells.items()}
        part.lines = self.lines[rows]
        return part

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        if problem := self.describe_text([*self.names, *self.target_names]):
            raise StagewiseError(f"{problem} Text needs `blocks`, with stagewise.OneHot or stagewise.Labels.")
        inputs = self.matrix(self.names, self.kinds)
        gaps = np.argwhere(np.isnan(inputs))
        if len(gaps):
            row, column = gaps[0]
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


def _shown_decimal(cells: set[str]) -> str | None:
    """For a column in which 1,234 could be either: what the file's other cells show."""
    points, commas = ({cell for cell in cells if pattern.fullmatch(cell)} for pattern in _NUMBERS.values())
    if len(points - commas) == len(commas - points):
        return None
    return "." if len(points - commas) > len(commas - points) else ","


def _decimal_by_delimiter(cells: set[str], delimiter: str, width: int) -> str | None:
    if delimiter == ";" and any("," in cell and _NUMBERS[","].fullmatch(cell) for cell in cells):
        return ","
    return "." if delimiter == "," and width > 1 else None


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
