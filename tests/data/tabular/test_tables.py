from pathlib import Path

import pytest

from stagewise import StagewiseError, Table
from stagewise.data.prepared import align_tables

CLEAN = 'size,weight,town,kind\n1.5,1200.25,Köln,a\nNA,-3,"Bonn, West",b\n2,4e-3,,007\n'
EXPECTED = [[1.5, 1200.25, "Köln", "a"], [None, -3, "Bonn, West", "b"], [2, 0.004, None, "007"]]
GERMAN = "size;weight;town;kind\n1,5;1.200,25;Köln;a\nNA;-3;Bonn, West;b\n2;0,004;;007\n"


def values(data):
    Path("a.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    table = Table("a.csv")
    assert table.names == ["size", "weight", "town", "kind"]
    return [[None if cell != cell else cell for cell in row] for row in table.matrix(table.names, table.kinds).tolist()]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        "Our survey\n\n" + CLEAN,
        "Our survey, 2024,,\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",-3,", " , -3 , ").replace("size,", " size , "),
        CLEAN.replace("1200.25", '"1,200.25"'),
        CLEAN.replace("Köln", "Ko\u0308ln"),
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
        GERMAN,
        "sep=;\n" + GERMAN,
        "Umfrage;;;\n" + GERMAN,
        GERMAN.replace(";", "\t"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(data):
    assert values(data) == EXPECTED


def test_parquet_reads_the_same():
    import pyarrow.parquet

    rows = [dict(zip(["size", "weight", "town", "kind"], row, strict=True)) for row in EXPECTED]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert values(Path("a.parquet").read_bytes()) == EXPECTED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "is empty"),
        ("size,kind\n", "no rows"),
        ("1,2\n3,4\n", "a.csv:1: this row holds numbers"),
        (CLEAN + "Source: us\n", "a.csv:5: this row has 1 cell"),
        (CLEAN + '1,2,x,"y\n3,4,x,y\n', "a.csv:5: a quote opens here"),
        (CLEAN.replace("town", "size"), 'two columns are named "size"'),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1...", "Parquet file"),
    ],
)
def test_a_bad_file_gets_its_cause(data, cause):
    with pytest.raises(StagewiseError, match=cause):
        values(data)


def test_a_table_of_numbers_needs_no_blocks():
    Path("a.csv").write_text("x,y,z\n1,2,3\n4,5,6\n")
    assert [part.tolist() for part in Table("a.csv", "y")[1]] == [[4, 6], [5]]
    with pytest.raises(StagewiseError, match='no column "yy". Did you mean "y"'):
        Table("a.csv", "yy")


@pytest.mark.parametrize(
    ("data", "names", "count"),
    [
        (",text\n0,hello\n1,world\n", ["text"], 2),
        (",text\na,hello\nb,world\n", ["text"], 2),
        (",,size\n0,a,1.5\n1,b,2.5\n", ["size"], 2),
        ("Our survey,\n,text\n0,hello\n", ["text"], 1),
        (",Our survey\nx,y\n1,2\n", ["x", "y"], 1),
    ],
)
def test_a_header_that_is_short_of_a_name_for_the_index_is_no_title(data, names, count):
    Path("a.csv").write_text(data)
    assert (Table("a.csv").names, len(Table("a.csv"))) == (names, count)


def test_a_header_in_capitals_reads_the_same_unless_two_columns_fit():
    Path("a.csv").write_text("X,SPECIES\n1,2\n")
    table = Table("a.csv", "species")
    assert ([part.tolist() for part in table[0]], table.target_names) == ([[1], [2]], ["species"])
    Path("a.csv").write_text("Species,SPECIES\n1,2\n")
    with pytest.raises(StagewiseError, match='no column "species"'):
        Table("a.csv", "species")


def test_a_label_in_other_capitals_is_named(caplog):
    Path("a.csv").write_text("x,species\n1,Adelie\n2,Gentoo\n3,ADELIE\n")
    Table("a.csv", "species")
    assert 'a.csv:4: "species" holds "ADELIE" here and "Adelie" above' in caplog.text


def test_an_evaluation_table_under_other_names_is_refused_as_the_model_takes_columns_by_position():
    Path("training.csv").write_text("a,b,y\n1,2,0\n3,4,1\n")
    Path("validation.csv").write_text("b,c,y\n1,2,0\n3,4,1\n")
    training, validation = Table("training.csv", "y"), Table("validation.csv", "y")
    with pytest.raises(StagewiseError, match="validation.csv lacks a, which the training table has"):
        align_tables(validation, training.layout(), may_drop_columns=True, by_name=False)
