"""Reads a CSV or Parquet file into columns."""

import functools
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from stagewise.data.tabular.columns import Column, Columns, NumberColumn, TextColumn
from stagewise.data.tabular.csv_files import read_csv, read_head
from stagewise.data.tabular.regular_csv import read_regular
from stagewise.errors import StagewiseError


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


class CsvFile:
    """Is read cell by cell at most once, and only if it is small or irregular, or its numbers are needed as text."""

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
        raise StagewiseError(f"{path} is no whole Parquet file: {error}") from None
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
