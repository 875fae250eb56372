"""Reads a CSV file, detecting its encoding, delimiter and header."""

import csv
import io
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from bs4.dammit import UnicodeDammit

from stagewise.errors import StagewiseError

_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # tried in this order, unless a byte order mark names one
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # how .xlsx, .xls and .gz start
_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_HEAD_BYTES = 1 << 16
_NUMBER_OR_EMPTY = re.compile(r"[-+]?[\d.,]*(e[-+]?\d+)?")


_Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


@dataclass(frozen=True)
class Cells:
    """A table's text, by column."""

    columns: dict[str, list[str]]
    lines: list[int]  # each row's line number in the file
    delimiter: str


@dataclass(frozen=True)
class Head:
    """The header and first rows of a large UTF-8 file."""

    names: list[str]  # an index column's name is empty
    line: int  # of the header
    start: int  # the byte offset after the header
    delimiter: str
    rows: list[list[str]]  # the first rows below the header


def read_head(path: Path, delimiter: str | None) -> Head | None:
    """Read the start of a large file as `read_csv` would. Return None if the file is small or irregular."""
    with path.open("rb") as file:
        lines = file.readlines(_HEAD_BYTES) + list(itertools.islice(file, 2 * _SAMPLE_ROWS))
        if not file.read(1):
            return None
    data = b"".join(lines)
    if data.count(b"\r") != data.count(b"\r\n"):
        return None
    try:
        data.decode()
        delimiter, rows = _delimiter_and_rows(path, data, delimiter)
        (line, header), body = _header_and_body(path, rows, delimiter)
    except (UnicodeDecodeError, StagewiseError):
        return None
    is_regular = header[-1] and body[0][0] == line + 1 and all(len(cells) == len(header) for _, cells in body)
    if len(rows) < _SAMPLE_ROWS or not is_regular or not delimiter.isascii() or delimiter in ' "':
        return None
    return Head(header, line, sum(map(len, lines[:line])), delimiter, [cells for _, cells in body[:_SAMPLE_ROWS]])


def read_csv(path: Path, data: bytes, delimiter: str | None) -> Cells:
    """Detect the delimiter and the header, and raise an error for rows that do not fit them."""
    delimiter, rows = _delimiter_and_rows(path, data, delimiter)
    (_, header), body = _header_and_body(path, rows, delimiter)
    width = _width(header)
    body = [(number, cells) for number, cells in body if cells[:width] != header[:width]]  # files joined end to end
    # A column without a name is an index, as pandas and R write it.
    columns = {name: [cells[at] for _, cells in body] for at, name in enumerate(header) if name}
    return Cells(columns, [number for number, _ in body], delimiter)


def _delimiter_and_rows(path: Path, data: bytes, delimiter: str | None) -> tuple[str, list[_Row]]:
    if data.startswith(_ARCHIVES):
        raise StagewiseError(f"{path} is a workbook or an archive. Save the table as CSV or Parquet.")
    text = UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise StagewiseError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # left by concatenating files, and by DOS
    if hint := re.match(r"\"?sep=(.)\"?(?=[\r\n])", text):  # Excel's delimiter hint
        delimiter = delimiter or hint[1]
        text = text[hint.end() :]
    delimiter = delimiter or max(_DELIMITERS, key=lambda candidate: _regularity(text, candidate))
    return delimiter, _rows(path, text, delimiter)


def _width(header: list[str]) -> int:
    return max(at for at, name in enumerate(header) if name) + 1


def _header_and_body(path: Path, rows: list[_Row], delimiter: str) -> tuple[_Row, list[_Row]]:
    if not rows:
        raise StagewiseError(f"{path} is empty.")
    first = _header_position([cells for _, cells in rows[:_SAMPLE_ROWS]])
    line, header = rows[first]
    body = rows[first + 1 :]
    if all(map(_NUMBER_OR_EMPTY.fullmatch, header)):
        raise StagewiseError(f"{path}:{line}: this row holds numbers, not the names of the columns. Add a header.")
    width = _width(header)
    for number, cells in body:
        if len(cells) < width or any(cells[width:]):
            raise StagewiseError(
                f"{path}:{number}: this row has {len(cells)} cell(s), but the header in line {line} has {width}. "
                f"Remove notes below the table, and quote text that holds {delimiter!r}."
            )
    if not body:
        raise StagewiseError(f"{path} has a header, but no rows.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise StagewiseError(f'{path}:{line}: two columns are named "{repeated[0]}". Rename one.')
    return rows[first], body


def _header_position(rows: list[list[str]]) -> int:
    """Return the header's row index. Title rows above it have fewer non-empty cells than the data rows."""
    filled = [sum(map(bool, cells)) for cells in rows]
    fullest = max(filled)
    first_full = next(at for at, count in enumerate(filled) if count > min(fullest - 1, max(1, fullest / 2)))
    if first_full and _is_header_after_index(rows[first_full - 1], rows[first_full:], fullest):
        return first_full - 1
    return first_full


def _is_header_after_index(cells: list[str], below: list[list[str]], width: int) -> bool:
    """Whether the row is a header that looks short only because the index is unnamed, as in pandas' `,text`."""
    names = list(itertools.dropwhile(lambda cell: not cell, cells[:width]))
    if len(cells) < width or not names or not all(names):
        return False
    has_number = [any(cell and _NUMBER_OR_EMPTY.fullmatch(cell) for cell in row) for row in below]
    next_row_is_header = not has_number[0] and any(has_number)
    return not next_row_is_header


def _regularity(text: str, delimiter: str) -> tuple[int, bool]:
    """Score a delimiter by how many of the first rows have equal width. A decimal comma misses the header row."""
    reader = csv.reader(io.StringIO(text[:1_000_000], newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        widths = Counter(len(row) for row in itertools.islice(reader, _SAMPLE_ROWS) if len(row) > 1)
    except csv.Error:
        return 0, False
    # A tie goes to the rarer delimiters. A file of one column, in which none occurs, counts as comma-separated.
    wins_tie = delimiter != "," if widths else delimiter == ","
    return max(widths.values(), default=0), wins_tie


def _rows(path: Path, text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise StagewiseError(f"{path}:{line}: {error}. Look for a quote that is not closed.") from None
    if rows and line - rows[-1][0] > 1 and text.count('"') % 2 and "\n" in rows[-1][1][-1]:
        raise StagewiseError(f"{path}:{rows[-1][0]}: a quote opens here, and is never closed.")
    return rows
