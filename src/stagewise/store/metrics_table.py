"""metrics.csv: one row for each step that logged something. A hidden copy restores it if it is lost or edited."""

import csv
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from stagewise.store import atomic

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_BLOCK_BYTES = 1 << 16

RAMP = "ramp/"
"""The prefix of the column of a ramp's key."""


def hidden_copy(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def stored_table(path: Path) -> bytes:
    """The hidden copy if there is one, and else the file itself."""
    return next((file.read_bytes() for file in (hidden_copy(path), path) if file.exists()), b"")


class MetricsTable:
    """Appends rows to metrics.csv and its copy in constant time. Only a new column rewrites them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.copy = hidden_copy(path)
        self.columns = ["step"]

    @classmethod
    def open(cls, path: Path, until_step: int) -> Self:
        """Open the table, and drop the rows after `until_step`, as those steps will be trained again."""
        table = cls(path)
        if not table.copy.exists():
            table.start_with([stored_table(path)], until_step)
            return table
        with atomic.writing(path):
            for file in filter(Path.exists, (table.copy, path)):
                _cut_after(file, until_step)
        if not (path.exists() and _size_and_ends(path) == _size_and_ends(table.copy)):
            table._restore_from_copy()
        with table.copy.open(encoding="utf-8", newline="") as lines:
            table.columns = next(csv.reader(lines), [])
        if table.columns[:1] != ["step"]:
            table.start_with([], until_step)
        return table

    def add(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": str(step), **{as_text(name): repr(value) for name, value in values.items()}}
        if row.keys() - set(self.columns):
            self._rewrite([*dict.fromkeys([*self.columns, *row])], read_rows(self.copy.read_bytes()))
        for path in (self.copy, self.path):
            with atomic.writing(path), path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)

    def sync(self) -> None:
        for path in (self.copy, self.path):
            with atomic.writing(path):
                atomic.sync(path)

    def start_with(self, tables: Sequence[bytes], until_step: int) -> None:
        """Replace all rows by those of these tables, up to a step."""

        def rows() -> Iterator[dict[str, str]]:
            return (row for table in tables for row in read_rows(table) if int(row["step"]) <= until_step)

        self._rewrite(list({"step": None} | {name: None for row in rows() for name in row}), rows())

    def _rewrite(self, columns: list[str], rows: Iterable[dict[str, str]]) -> None:
        self.columns = columns
        with atomic.replacing(self.copy) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        self._restore_from_copy()

    def _restore_from_copy(self) -> None:
        with atomic.replacing(self.path) as temporary:
            shutil.copyfile(self.copy, temporary)


def _lines_backwards(path: Path) -> Iterator[tuple[bytes, int]]:
    """Yield each complete line, last first, with the offset of its end."""
    with path.open("rb") as file:
        start = end = file.seek(0, os.SEEK_END)
        unread = b""
        while start:
            size = min(start, _BLOCK_BYTES)
            start = file.seek(start - size)
            lines = io.BytesIO(file.read(size) + unread).readlines()
            unread = lines.pop(0) if start else b""
            for line in reversed(lines):
                if line.endswith(b"\n"):
                    yield line, end
                end -= len(line)


def _cut_after(path: Path, step: int) -> None:
    """Truncate the table after `step`. After a power cut, the rows since the last checkpoint may be garbage."""
    kept = 0
    for line, end in _lines_backwards(path):
        first = line.partition(b",")[0].strip()
        if b"\0" not in line and (first == b"step" or (first.isdigit() and int(first) <= step)):
            kept = end
            break
    if kept < path.stat().st_size:
        os.truncate(path, kept)


def _size_and_ends(path: Path) -> tuple[int, bytes, bytes]:
    with path.open("rb") as file:
        start, size = file.read(_BLOCK_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _BLOCK_BYTES))
        return size, start, file.read()


def read_rows(table: bytes) -> Iterator[dict[str, str]]:
    """Yield the rows of a table without their empty cells, skipping a truncated last line."""
    whole_lines = (line for line in io.BytesIO(table) if line.endswith(b"\n"))
    rows = csv.reader(line.replace(b"\0", b"").decode(errors="replace") for line in whole_lines)
    names = next(rows, [])
    for row in rows:
        if row and row[0].isdigit():
            yield {name: value for name, value in zip(names, row, strict=False) if value}


def as_text(name: str) -> str:
    """Keep a spreadsheet from reading the user's text as a formula."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


def is_setting(column: str) -> bool:
    """Whether a column shows a setting or the data's progress, and not a measurement."""
    return column.partition("/")[0] == "lr" or column.startswith((RAMP, "share/", "passes/"))
