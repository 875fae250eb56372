"""Caches that the user's code keeps, under the real Snakemake."""

from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from editing import LINE, by_hand, edit, weight, write_line_project
from harness import config
from running import make_project, snakemake

pytestmark = pytest.mark.slow

CACHING = """
SCALE = 1.0


def rows():
    if not Path("cache").exists():
        torch.save(torch.stack(points("training").tensors) * torch.tensor([1.0, SCALE])[:, None, None], "cache")
    return torch.load("cache")


def cached():
    return torch.utils.data.TensorDataset(*rows())


"""
CACHED = config(LINE, data={"_target_": "line.cached"}, callbacks=[], metrics={})


def with_cache(settings, code=CACHING):
    make_project(settings)
    write_line_project()
    edit("line.py", "def plot_curves():", code + "def plot_curves():")


def test_an_edit_stops_the_reader_of_a_cache_that_was_built_on_import():
    with_cache(CACHED, CACHING.replace("*rows())", "*ROWS)\n\n\nROWS = rows()"))
    snakemake("train_a")
    edit("line.py", "SCALE = 1.0", "SCALE = 1.5")
    assert "stale: cache. Since your code wrote it, SCALE in line.py changed" in snakemake("train_a", ok=False).output


def test_a_cache_that_one_job_has_rebuilt_is_not_held_against_the_next():
    with_cache(config(CACHED, stages=[{"name": "a", "steps": 6}, {"name": "b", "parent": "none", "steps": 5}]))
    snakemake("train_a", "train_b")
    edit("line.py", "SCALE = 1.0", "SCALE = 1.5")
    Path("cache").unlink()
    assert "before the last edit" not in snakemake("--cores", "1", "convert_a", "convert_b").output
    assert weight("b") == approx(by_hand((5, 1), slope=3))
    Path("cache").unlink()
    assert "Nothing to be done" in snakemake("convert_a", "convert_b").output
