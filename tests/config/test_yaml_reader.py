import codecs
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stagewise.config.yaml_reader import MAX_BYTES, read_file, read_text
from stagewise.errors import ConfigError

TEXT = "name: größe\nmodel:\n  lr: 1e-4  # a comment\n"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("120_000", 120000),
        ("2e5", 200000.0),
        ("-.5", -0.5),
        ("010", 10),
        ("no", "no"),
        ("on", "on"),
        ("True", True),
        ("4:00:00", "4:00:00"),
        ("2026-01-01", "2026-01-01"),
        ("'1e-4'", "1e-4"),
        ("!!str 5", "5"),
        ("{T_max: ${steps}}", {"T_max": "${steps}"}),
    ],
)
def test_values_read_as_meant(text, value):
    found = read_text(f"key: {text}", "f").plain()["key"]
    assert (found, type(found)) == (value, type(value))


def test_labels_stay_as_typed():
    assert read_text("version: 1.10\nstages: [{name: 007}]", "f").plain() == {
        "version": "1.10",
        "stages": [{"name": "007"}],
    }


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.rstrip().encode(),
        f"---\n{TEXT}\n\n...\n".encode(),
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(data):
    Path("f").write_bytes(data)
    assert read_file(Path("f"), "f").plain() == {"name": "größe", "model": {"lr": 0.0001}}


def test_anchors_and_merge_keys():
    tree = read_text("a: &a {x: 1, y: 2}\nb: *a\nc: {<<: *a, y: 3}", "f")
    assert tree.plain() == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 2}, "c": {"x": 1, "y": 3}}


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a: 1\nb: 2\na: 3", r"f:3: a is repeated.* f:1"),
        (b"a:\n\tb: 1", r"f:2: this is not valid YAML.*Use spaces"),
        ("a:\u00a01\nb: 2".encode(), r"f:2: this is not valid YAML.*Line 1 holds a no-break space"),
        (b"a: [1,\nb: 2", r"f:2: this is not valid YAML"),
        (b"a: 1\n---\nb: 2", r"f:2: a second YAML document"),
        (b"a: *.head", r"f:1: this is not valid YAML.*quote text that starts with \*"),
        (b"a: &a [*a]", r"no complete &a"),
        (b"a: !!python/object/apply:os.getcwd []", r"f:1: a has the tag"),
        (b"a: 1\nb: \x00", r"f:2: this line holds a control character"),
        ("a: 1\nb: größe".encode("latin-1"), r"f:2: this is not UTF-8"),
        (BOMB.encode(), r"past the limit of 50,000"),
        (b"[" * 5000, r"nested deeper than the limit of 40"),
        (b"#" * (MAX_BYTES + 1), r"larger than the limit of 256 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(data, message):
    Path("f").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_file(Path("f"), "f")


@given(st.text("ab1e:-&*[]{}<,'\"!?|>#$ \n\t", max_size=30))
def test_any_text_reads_or_is_refused(text):
    try:
        read_text(text, "f")
    except ConfigError as error:
        assert str(error).startswith("f:")  # noqa: PT017


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("aä :#\n", max_size=6),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    )
)
def test_what_pyyaml_writes_reads_back(value):
    assert read_text(yaml.safe_dump(value), "f").plain() == value
