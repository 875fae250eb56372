"""A fast path that reads a large, regular CSV file with Arrow, one block at a time.

csv_files.py defines how a file is parsed. It handles every error, and anything that Arrow might read differently.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from stagewise.data.tabular.columns import FIRST_CELLS, Column, Columns, NumberColumn, TextColumn
from stagewise.data.tabular.csv_files import Head

_BLOCK_BYTES = 1 << 20
_BLOCK_BYTES_FOR_A_COLUMN = 1 << 12
_PLAIN = {mark: re.compile(rf"-?(0|[1-9][0-9]*)([{mark}][0-9]*)?([eE][-+]?[0-9]+)?") for mark in ".,"}
_SPECIAL_CHARACTERS = re.compile('["\n\r\0\x1a\ufeff]')
_ZERO, _NINE, _MINUS, _PLUS, _POINT, _COMMA, _NEWLINE = b"09-+.,\n"


class _Irregular(Exception):
    pass


def read_regular(
    path: Path, head: Head, gaps: Collection[str], read_text: Callable[[str], TextColumn]
) -> Columns | None:
    """Return None if the rows are irregular. `read_text` rereads a numeric column as text when that is needed."""
    blocks = partial(_blocks, path, head.start, max(_BLOCK_BYTES, _BLOCK_BYTES_FOR_A_COLUMN * len(head.names)))
    newlines = sum(int(np.count_nonzero(np.frombuffer(block, np.uint8) == _NEWLINE)) for block in blocks())
    reader = _Reader(head, gaps, newlines + 1)
    try:
        for block in blocks():
            reader.add(block)
        return reader.columns(read_text)
    except (_Irregular, pa.ArrowException, UnicodeDecodeError):
        return None


def _blocks(path: Path, start: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(size) + file.readline():
            yield block


class _Reader:
    """Parses blocks of rows. The numeric columns and the decimal mark are inferred from the first rows."""

    def __init__(self, head: Head, gaps: Collection[str], most_rows: int) -> None:
        self.head = head
        self.gaps = gaps
        samples = [[cell for cell in cells if cell not in gaps] for cells in zip(*head.rows, strict=True)]
        plain = {
            mark: [at for at, cells in enumerate(samples) if all(map(pattern.fullmatch, cells))]
            for mark, pattern in _PLAIN.items()
        }
        self.decimal = max(plain, key=lambda mark: len(plain[mark]))
        self.numeric = plain[self.decimal]
        self.texts: dict[int, list[str]] = {at: [] for at in sorted(set(range(len(samples))) - set(self.numeric))}
        self.numbers = np.empty((len(self.numeric), most_rows))
        self.rows = 0
        self.first: list[pa.Table] = []
        self.lines: list[NDArray[np.int64]] = []
        self.next_line = head.line + 1
        labels = [str(at) for at in range(len(samples))]
        self.parse = csv.ParseOptions(delimiter=head.delimiter, ignore_empty_lines=False)
        self.read = csv.ReadOptions(use_threads=False, column_names=labels)
        self.convert = csv.ConvertOptions(
            column_types=dict.fromkeys(labels, pa.string()),
            null_values=[gap for gap in gaps if gap and gap == gap.strip()],
            strings_can_be_null=True,
            check_utf8=False,  # Python decodes the text, and all else is a number
        )

    def add(self, block: bytes) -> None:
        self.read.block_size = len(block) + 1
        table = csv.read_csv(pa.BufferReader(block), self.read, self.parse, self.convert).combine_chunks()
        lines = np.arange(self.next_line, self.next_line + len(table))
        self.next_line += len(table)
        cells = pa.concat_arrays([table.column(at).chunk(0) for at in (*self.numeric, *self.texts)])
        lengths = np.diff(_offsets(cells)).reshape(-1, len(table))
        is_filled = lengths.any(axis=0)
        if not is_filled.all():  # blank lines, or rows of missing values
            is_filled |= cells.is_null().to_numpy(zero_copy_only=False).reshape(lengths.shape).any(axis=0)
        numbers = _as_numbers(cells.slice(0, len(self.numeric) * len(table)), self.decimal).reshape(-1, len(table))
        if not is_filled.all():
            table, lines, numbers = table.filter(is_filled), lines[is_filled], numbers[:, is_filled]
        if sum(map(len, self.first)) < FIRST_CELLS:
            self.first.append(table.take(np.arange(min(FIRST_CELLS, len(table)))))
        if self.rows + len(table) > self.numbers.shape[1]:  # lines that end in a carriage return alone
            raise _Irregular
        self.numbers[:, self.rows : self.rows + len(table)] = numbers
        self.rows += len(table)
        self.lines.append(lines)
        for at, texts in self.texts.items():
            texts += self._as_texts(table.column(at), self.head.names[at])

    def _as_texts(self, column: pa.ChunkedArray, name: str) -> list[str]:
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        distinct: list[str] = [cell or "" for cell in encoded.dictionary.to_pylist()]
        texts = [cell.strip() for cell in distinct]
        is_padded_blank = any(cell.isspace() for cell in distinct)
        if is_padded_blank or _SPECIAL_CHARACTERS.search("".join(distinct)) or (name and name in texts):
            raise _Irregular
        return [texts[index] for index in encoded.indices.to_numpy().tolist()]

    def columns(self, read_text: Callable[[str], TextColumn]) -> Columns:
        first = pa.concat_tables(self.first).slice(0, FIRST_CELLS)
        found: dict[int, Column] = {at: TextColumn.of(texts, self.gaps) for at, texts in self.texts.items()}
        for values, at in zip(self.numbers[:, : self.rows], self.numeric, strict=True):
            found[at] = NumberColumn(values, self.decimal, partial(read_text, self.head.names[at]), first.column(at))
        by_name = {name: found[at] for at, name in enumerate(self.head.names) if name}
        return Columns(by_name, np.concatenate(self.lines), self.head.delimiter)


def _offsets(cells: pa.StringArray) -> NDArray[np.int32]:
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)


def _as_numbers(cells: pa.StringArray, decimal: str) -> NDArray[np.float64]:
    """Parse the cells, with NaN for a missing value. Rejects `007` and `inf`, which Arrow would accept."""
    offsets = _offsets(cells)
    starts, lengths = offsets[:-1], np.diff(offsets)
    if not offsets[-1]:
        return np.full(len(cells), np.nan)
    text: Any = np.frombuffer(cells.buffers()[2], np.uint8, offsets[-1])
    first = text.take(starts, mode="clip")
    has_sign = (first == _MINUS) | (first == _PLUS)
    digits = starts + has_sign
    second = text.take(digits + 1, mode="clip")
    is_code = (text.take(digits, mode="clip") == _ZERO) & (second >= _ZERO) & (second <= _NINE)
    if (is_code & (lengths > 1 + has_sign)).any():
        raise _Irregular
    if decimal == ",":
        if (text == _POINT).any():
            raise _Irregular
        text = np.where(text == _COMMA, np.uint8(_POINT), text)
    is_present = lengths > 0
    present = pa.py_buffer(np.packbits(is_present, bitorder="little"))
    texts = pa.StringArray.from_buffers(len(cells), pa.py_buffer(offsets), pa.py_buffer(text), present)
    numbers: NDArray[np.float64] = np.array(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))
    if (np.isfinite(numbers) != is_present).any():
        raise _Irregular
    return numbers
