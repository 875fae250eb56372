"""Finds out whether 1,234 is a thousand or so, or just over one."""

import itertools
from collections.abc import Collection, Iterator

from stagewise.data.tabular.columns import NUMBERS, Column

OTHER_MARK = {".": ",", ",": "."}


def _cells_that_show(mark: str, columns: Collection[Column]) -> Iterator[str]:
    """The distinct ones among the first cells that are numbers only with this decimal mark."""
    other, seen = OTHER_MARK[mark], set()
    for column in columns:
        for cell in () if column.is_plain(other) else column.first_cells():
            has_mark = cell and ("." in cell or "," in cell)
            if cell and has_mark and cell not in seen:
                seen.add(cell)
                if NUMBERS[mark].fullmatch(cell) and not NUMBERS[other].fullmatch(cell):
                    yield cell


def shown_by_cells(columns: Collection[Column]) -> str | None:
    """The mark that more cells show."""
    for point, comma in itertools.zip_longest(_cells_that_show(".", columns), _cells_that_show(",", columns)):
        if point is None or comma is None:
            return "." if comma is None else ","
    return None


def shown_by_delimiter(columns: Collection[Column], delimiter: str) -> str | None:
    cells = (cell for column in columns for cell in column.first_cells() if cell)
    if delimiter == ";" and any("," in cell and NUMBERS[","].fullmatch(cell) for cell in cells):
        return ","
    return "." if delimiter == "," and len(columns) > 1 else None


def mark_of(column: Column, usual: str) -> str:
    """The usual one, unless only the other makes numbers of all cells."""
    other = OTHER_MARK[usual]
    return other if column.first_text(usual) is not None and column.first_text(other) is None else usual
