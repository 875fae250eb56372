"""Large files are read by Arrow. What they mean is what the same rows mean when they are read cell by cell."""

import random
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from stagewise import StagewiseError, Table
from stagewise.data.tabular import csv_files, regular_csv, tables
from stagewise.data.tabular.columns import NumberColumn
from stagewise.data.tabular.tables import TableLayout

ROWS = 700
KINDS = {
    "float": lambda draw: repr(draw.gauss(0, 1) * 10 ** draw.randint(-8, 8)),
    "whole": lambda draw: str(draw.randint(-50, 50)),
    "either": lambda draw: f"{draw.uniform(1, 999):.3f}",
    "comma": lambda draw: f'"{draw.uniform(0, 9):.2f}"'.replace(".", ","),
    "text": lambda draw: draw.choice(["Köln", "Bonn", '"a, b"', "NA", ""]),
}
CELLS = ["007", "-01", "+1", ".5", "5.", "1e999", "inf", "nan", "NA", " NA", "", " ", " 2", "1,5", '"1,200.5"', "1 000"]
CELLS += ["\u22121", "0x10", "1e", "-", "-999", "BONN", '"a\nb"', '"open', 'a"b', ' "x"', "\0", "\ufeff1", "1.234.567"]
LINES = ["", "  ", "Source: us", "gaps", "empty cells", "header"]


def found(path, training=None, **options):
    try:
        table = Table(path, **options)
        if training:
            table.read_like(TableLayout(table.names, dict.fromkeys(table.names, training), True))
        part = table.take([5, 1, len(table) - 1])
        matrices = [one.matrix(one.names, one.kinds) for one in (table, part)]
        matrices.append(part.matrix(part.names, dict.fromkeys(part.names, "text")))
        described = table.layout(), table.kinds, table.lines.tolist(), table.describe_text(table.names)
        return described, [[[repr(cell) for cell in row] for row in matrix.tolist()] for matrix in matrices]
    except StagewiseError as error:
        return str(error)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_files, "_HEAD_BYTES", 10)
    monkeypatch.setattr(regular_csv, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(regular_csv, "_BLOCK_BYTES_FOR_A_COLUMN", 500)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    kinds=st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=3),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\n", "\r\n"]),
    above=st.sampled_from(["", "", "\ufeff", "Our survey\n\n"]),
    has_index=st.booleans(),
    cell=st.none() | st.sampled_from(CELLS),
    line=st.none() | st.sampled_from(LINES),
    options=st.sampled_from([{}, {}, {"decimal": ","}, {"gaps": ["-999", "3"]}, {"training": ","}]),
    seed=st.integers(0, 1000),
)
def test_arrow_gives_the_same_values_and_messages(
    kinds, delimiter, ending, above, has_index, cell, line, options, seed
):
    draw = random.Random(seed)
    rows = [[f"c{at}" for at in range(len(kinds))], *([KINDS[kind](draw) for kind in kinds] for _ in range(ROWS))]
    if has_index:
        rows = [[str(number or ""), *row] for number, row in enumerate(rows)]
    if cell is not None:
        rows[draw.randrange(450, ROWS)][-1] = cell
    if line is not None:
        whole = {"gaps": ["NA"] * len(rows[0]), "empty cells": [""] * len(rows[0]), "header": rows[0]}
        rows.insert(draw.choice([500, ROWS + 1]), whole.get(line, [line]))
    Path("a.csv").write_bytes((above + "".join(delimiter.join(row) + ending for row in rows)).encode())
    with mock.patch.object(tables, "read_head", return_value=None):
        expected = found("a.csv", **options)
    assert found("a.csv", **options) == expected


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ",")])
def test_regular_numbers_never_become_strings_beside_text_and_gaps(delimiter, decimal, monkeypatch):
    values = np.random.default_rng(0).normal(size=(ROWS, 2))
    values[600, 1] = np.nan
    rows = [[repr(a).replace(".", decimal), repr(b).replace(".", decimal), "x"] for a, b in values.tolist()]
    Path("a.csv").write_text("\n".join(delimiter.join(row) for row in [["a", "b", "label"], *rows]) + "\n\n")
    monkeypatch.setattr(tables, "read_csv", None)
    table = Table("a.csv", "label")
    np.testing.assert_array_equal(table.matrix(table.names, table.kinds), values)
    assert table.lines.tolist() == list(range(2, ROWS + 2))


def test_late_lines_that_end_in_a_carriage_return_alone_are_all_read():
    lines = [f"{number},{number / 2}" + ("\n" if number < 600 else "\r") for number in range(ROWS)]
    Path("a.csv").write_bytes(("a,b\n" + "".join(lines)).encode())
    table = Table("a.csv")
    assert table.matrix(table.names, table.kinds).tolist() == [[number, number / 2] for number in range(ROWS)]


def test_the_numbers_of_a_parquet_file_never_become_strings(monkeypatch):
    columns = {"whole": [1, None, -999], "single": pa.array([0.1, float("nan"), 3], pa.float32())}
    parquet.write_table(pa.table(columns), "a.parquet")
    monkeypatch.setattr(NumberColumn, "_text", None)
    table = Table("a.parquet", gaps=["nan", "-999"])
    expected = [[1, np.float32(0.1)], [np.nan, np.nan], [np.nan, 3]]
    np.testing.assert_array_equal(table.matrix(table.names, table.kinds), expected)
    assert all(isinstance(column, NumberColumn) for column in table.columns.values())
