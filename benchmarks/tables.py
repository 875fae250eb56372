"""Reading a table of numbers, up to its array, beside Arrow's own reader."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks.measuring import Row, interleaved, ratio_row, run, seconds, verdict
from stagewise import Table

COLUMNS, ROWS = 20, 100_000


def _write(name: str, count: int) -> None:
    values = np.random.default_rng(0).normal(size=(COLUMNS, count)).round(6)
    table = pa.table({f"x{at}": column for at, column in enumerate(values)})
    csv.write_csv(table, f"{name}.csv")
    parquet.write_table(table, f"{name}.parquet")


def _read(path: str) -> None:
    table = Table(path)
    assert table.matrix(table.names, table.kinds).shape[1] == COLUMNS


def _memory(field: str) -> int:
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) * 1024


def rows() -> Iterator[Row]:
    for name, count in (("tiny", 2000), ("small", ROWS), ("large", 10 * ROWS)):
        _write(name, count)
    readers = {
        "ours": partial(_read, "small.csv"),
        "arrow": partial(csv.read_csv, "small.csv", csv.ReadOptions(use_threads=False)),
        "large": partial(_read, "large.csv"),
        "arrow's large": partial(csv.read_csv, "large.csv", csv.ReadOptions(use_threads=False)),
        "parquet": partial(_read, "small.parquet"),
        "arrow's parquet": partial(parquet.read_table, "small.parquet", use_threads=False),
    }
    times = interleaved({name: partial(seconds, read) for name, read in readers.items()}, 7)
    what = "Reading a CSV table of 2 million numbers"
    yield ratio_row(what, "`pyarrow.csv.read_csv`, one thread", times["ours"], times["arrow"], "s", "≤ 3")
    added, array = int(run(sys.executable, "-m", "benchmarks.tables")) / 1e6, COLUMNS * ROWS * 8 / 1e6
    figures = f"{added:.0f}, {array:.0f} MB"
    yield "Memory that it adds", "the array", f"{added / array:.2f}x", figures, verdict(added / array, "≤ 3")
    yield ratio_row("The same at 20 million", "its own 2 million", times["large"], times["ours"], "s", "≤ 10")
    yield ratio_row("", "`read_csv` of those", times["large"], times["arrow's large"], "s", "≤ 3")
    yield ratio_row("The 2 million as Parquet", "`read_table`", times["parquet"], times["arrow's parquet"], "s")


if __name__ == "__main__":
    _read("tiny.csv")  # which loads the libraries' code
    before = _memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _read("small.csv")
    print(_memory("VmHWM") - before)
