"""metrics.csv: one row for each step that logged something."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from stagewise.store import atomic

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class MetricsTable:
    """Appends to the file, and writes it anew when a row brings a new column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = ["step"]

    @classmethod
    def open(cls, path: Path, until_step: int) -> Self:
        """Open the table, and drop the rows after `until_step`, as those steps will be trained again."""
        table = cls(path)
        table._rewrite([row for row in table._rows() if int(row["step"]) <= until_step])
        return table

    def add(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": str(step), **{as_text(name): repr(value) for name, value in values.items()}}
        if row.keys() - set(self.columns):
            self._rewrite([*self._rows(), row])
            return
        with atomic.writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)

    def sync(self) -> None:
        with atomic.writing(self.path):
            atomic.sync(self.path)

    def _rows(self) -> list[dict[str, str]]:
        return list(read_rows(self.path.read_bytes() if self.path.exists() else b""))

    def start_with(self, tables: Iterable[bytes]) -> None:
        """Replace all rows by those of these tables."""
        self._rewrite([row for table in tables for row in read_rows(table)])

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        self.columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        atomic.write_text(self.path, text.getvalue())


def read_rows(table: bytes) -> Iterator[dict[str, str]]:
    """The rows of a table, each without its empty cells. A last line that a kill has cut is left out."""
    whole_lines = table[: table.rfind(b"\n") + 1].replace(b"\0", b"").decode(errors="replace")
    rows = csv.reader(io.StringIO(whole_lines, newline=""))
    names = next(rows, [])
    for row in rows:
        if row and row[0].isdigit():
            yield {name: value for name, value in zip(names, row, strict=False) if value}


def as_text(name: str) -> str:
    """Keep a spreadsheet from reading the user's text as a formula."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name
