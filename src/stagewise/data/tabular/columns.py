"""A table's columns, held as text or as numbers that were parsed without creating Python strings."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

FIRST_CELLS = 1000
"""The number of cells per column that are used to detect the decimal mark."""


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} \u00a0\u202f'][0-9]{{3}})+)"  # 007 is a code
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""The pattern of a number, by decimal mark."""
_IGNORED_CHARACTERS = {decimal: re.compile(rf"[^0-9eE+\-{decimal}]") for decimal in NUMBERS}


def normal(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class TextColumn:
    """Each cell's text, or None for a missing value."""

    cells: NDArray[Any]

    @classmethod
    def of(cls, cells: Iterable[str], gaps: Collection[str]) -> TextColumn:
        return cls(np.array([None if cell in gaps else normal(cell) for cell in cells], dtype=object))

    def first_cells(self) -> Iterable[str | None]:
        return self.cells[:FIRST_CELLS]

    def is_plain(self, decimal: str) -> bool:
        """Whether all cells are known, without reading their text, to be numbers with this decimal mark."""
        return False

    def first_text(self, decimal: str) -> int | None:
        """The first row that holds something other than a number."""
        pattern = NUMBERS[decimal]
        return next((at for at, cell in enumerate(self.cells) if cell and not pattern.fullmatch(cell)), None)

    def numbers(self, decimal: str) -> NDArray[np.float64]:
        """Parse the cells, with NaN for a missing value."""
        others = _IGNORED_CHARACTERS[decimal]
        texts = (
            others.sub("", cell.replace("\u2212", "-")).replace(",", ".") if cell else "nan" for cell in self.cells
        )
        return np.fromiter(map(float, texts), np.float64, len(self.cells))

    def gaps(self) -> NDArray[np.bool_]:
        return np.array([cell is None for cell in self.cells], dtype=bool)

    def take(self, rows: Sequence[int]) -> TextColumn:
        return TextColumn(self.cells[rows])


@dataclass(frozen=True)
class NumberColumn:
    """Numbers without thousands separators. Behaves like a `TextColumn`, but reads the text only when needed."""

    values: NDArray[np.float64]  # NaN for a missing value
    decimal: str
    read_text: Callable[[], TextColumn]  # of all rows in the file
    first: Any = None  # the first cells as an Arrow array, if available
    rows: NDArray[np.int64] | None = None  # row indices in the file, if this is a subset

    def _text(self) -> TextColumn:
        whole = self.read_text()
        return whole if self.rows is None else TextColumn(whole.cells[self.rows])

    @property
    def cells(self) -> NDArray[Any]:
        return self._text().cells

    def first_cells(self) -> Iterable[str | None]:
        return self._text().first_cells() if self.first is None else self.first.to_pylist()

    def is_plain(self, decimal: str) -> bool:
        return decimal == self.decimal

    def first_text(self, decimal: str) -> int | None:
        return None if decimal == self.decimal else self._text().first_text(decimal)

    def numbers(self, decimal: str) -> NDArray[np.float64]:
        return self.values if decimal == self.decimal else self._text().numbers(decimal)

    def gaps(self) -> NDArray[np.bool_]:
        return np.isnan(self.values)

    def take(self, rows: Sequence[int]) -> NumberColumn:
        in_file = np.asarray(rows, dtype=np.int64) if self.rows is None else self.rows[rows]
        return replace(self, values=self.values[rows], first=None, rows=in_file)


Column = TextColumn | NumberColumn


@dataclass(frozen=True)
class Columns:
    """The columns of one file."""

    by_name: dict[str, Column]
    lines: NDArray[np.int64]  # each row's line number in the file
    delimiter: str
