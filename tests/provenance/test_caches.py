"""A cache that the user's code keeps stands in for the data that it was made from."""

import shutil
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from editing import LINE, POINTS, by_hand, edit, plain_run, status, weight
from harness import config, stop_at, write
from stagewise.errors import StagewiseError
from stagewise.store import own_files

pytestmark = pytest.mark.slow

STEEPER = "1 3\n2 6\n"
BUILDERS = {
    "after reading": "cache.write_text(raw.read_text())",
    "while reading": "with cache.open('w') as out:\n            out.write(raw.read_text())",
    "through another": "cache.write_text(first(raw).read_text())",
}
CACHING = """
def first(raw):
    if not (copy := Path("first", raw.name)).exists():
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(raw.read_text())
    return copy


def cached(split):
    raw, cache = Path("poi" + "nts", split), Path("ca" + "che", split)
    cache.parent.mkdir(exist_ok=True)
    if not cache.exists():
        BUILDER
    return points(split, cache.parent)


"""
CACHED = config(LINE, data={"_target_": "line.cached"})
LATER = config(CACHED, seed=1)  # its jobs read only the cache


def with_cache(builder="after reading"):
    edit("line.py", "def plot_curves():", CACHING.replace("BUILDER", BUILDERS[builder]) + "def plot_curves():")


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_stage_that_has_read_only_a_cache_follows_an_edit_of_the_data(builder):
    with_cache(builder)
    plain_run(CACHED)
    if builder == "through another":
        shutil.rmtree("cache")
        plain_run(config(CACHED, seed=2))
    plain_run(LATER)
    assert plain_run(LATER) == []
    write(STEEPER, "points/training")
    assert status()["outdated_because"] == ["points/training changed"]
    for folder in ("cache", "first"):
        shutil.rmtree(folder, ignore_errors=True)
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 1), slope=3))


def test_so_does_one_that_reads_the_cache_while_its_writer_is_running(monkeypatch):
    with_cache()
    with monkeypatch.context() as patches:
        patches.setattr(own_files, "_close", lambda *_: None)  # the journals stay open, as after a kill too
        plain_run(CACHED)
    plain_run(LATER)
    write(STEEPER, "points/training")
    assert status()["outdated_because"] == ["points/training changed"]
    with pytest.raises(StagewiseError, match="A cache seems to be stale: cache/training"):
        plain_run(LATER)


@pytest.mark.parametrize("ending", ["finishes", "fails"])
def test_a_stale_cache_stops_the_job_until_it_is_removed(ending):
    with_cache()
    if ending == "fails":
        edit("line.py", "    return points(split, cache.parent)", "    1 / 0")
        with pytest.raises(ZeroDivisionError):
            plain_run(CACHED)
        edit("line.py", "    1 / 0", "    return points(split, cache.parent)")
    else:
        plain_run(CACHED)
    write(STEEPER, "points/training")
    with pytest.raises(StagewiseError, match=r"stale: cache/training\. .* points/training"):
        plain_run(LATER)
    Path("cache/training").unlink()
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 1), slope=3))


@pytest.mark.parametrize("first", ["stays", "is removed", "has just been built on"])
def test_a_cache_of_a_stale_cache_is_stale(first):
    with_cache("through another")
    plain_run(CACHED)
    write(STEEPER, "points/training")
    if first != "stays":
        shutil.rmtree("first" if first == "is removed" else "cache")
    with pytest.raises(StagewiseError, match=r"stale: cache/training.* points/training changed"):
        plain_run(LATER)


@pytest.mark.parametrize("what", ["the data is written again", "the data is deleted", "the cache is touched"])
def test_a_cache_is_still_used_if(what):
    with_cache()
    plain_run(CACHED)
    write(STEEPER if "touched" in what else POINTS, "points/training")
    if "deleted" in what:
        shutil.rmtree("points")
    if "touched" in what:
        Path("cache/training").touch()
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 1)))
    assert plain_run(LATER) == []


@pytest.mark.parametrize("first", ["is still running", "has not validated"])
def test_code_that_renews_its_own_caches_is_not_stopped(first, monkeypatch):
    with_cache()
    edit("line.py", "if not cache.exists():", "if not cache.exists() or raw.stat().st_mtime > cache.stat().st_mtime:")
    validating = config(CACHED, validation={"every_steps": 2})
    plain_run(validating)  # which writes the cache of the validation split after reading the training data
    write(STEEPER, "points/training")
    with monkeypatch.context() as patches:
        if first == "is still running":
            patches.setattr(own_files, "_close", lambda *_: None)
            stop_at(validating, 3)
        else:
            stop_at(config(CACHED, data={"_target_": "line.cached", "splits": {"validation": None}}), 3)
    assert "validate_a" in plain_run(config(validating, seed=1))
    assert weight() == approx(by_hand((6, 1), slope=3))


@pytest.mark.parametrize("builder", ["after reading", "while reading"])
def test_a_cache_does_not_depend_on_the_data_of_those_before_and_after_it(builder):
    with_cache(builder)
    both = "def mixed(split):\n    for name in ('before', split, 'after', 'before'):\n        cached(name)\n"
    edit("line.py", "def plot_curves():", f"{both}    return cached(split)\n\n\ndef plot_curves():")
    for text in (POINTS, STEEPER):
        for name in ("before", "after"):
            write(text, f"points/{name}")
        if text == POINTS:
            plain_run(config(LINE, data={"_target_": "line.mixed"}))
        assert ("train_a" in plain_run(LATER)) == (text == POINTS)
    assert "train_a" in plain_run(config(CACHED, seed=2))
    write(STEEPER, "points/training")
    assert status()["outdated_because"] == ["points/training changed"]


ELSEWHERE = """
def cached(split):
    import numpy, safetensors.numpy

    cache = Path("FOLDER", split).expanduser()
    cache.parent.mkdir(parents=True, exist_ok=True)
    if not cache.exists():
        rows = numpy.loadtxt(f"points/{split}", dtype="float32")
        SAVE
    rows = torch.tensor(LOAD)
    return torch.utils.data.TensorDataset(rows[:, :1], rows[:, 1:])


"""
BY_NUMPY = "numpy.savetxt(cache, rows)", "numpy.loadtxt(cache, dtype='float32')"
BY_SAFETENSORS = "safetensors.numpy.save_file({'': rows}, cache)", "safetensors.numpy.load_file(cache)['']"


@pytest.mark.parametrize(
    ("folder", "save", "load"),
    [*((one, *BY_NUMPY) for one in (".cache", "home/.cache/mine", "results/cache")), ("cache", *BY_SAFETENSORS)],
)
def test_a_cache_is_also_seen_in_a_folder_that_holds_no_data_and_through_safetensors(folder, save, load):
    code = ELSEWHERE.replace("FOLDER", folder).replace("SAVE", save).replace("LOAD", load)
    edit("line.py", "def plot_curves():", code + "def plot_curves():")
    plain_run(CACHED)
    plain_run(LATER)
    assert plain_run(LATER) == []
    write(STEEPER, "points/training")
    with pytest.raises(StagewiseError, match=f"A cache seems to be stale: {folder}/training"):
        plain_run(LATER)
    shutil.rmtree(folder)
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 1), slope=3))


def test_a_download_after_reading_the_data_stops_nothing_when_the_data_changes():
    download = "    if not Path('vocabulary').exists():\n        Path('vocabulary').write_text('a b')\n"
    edit("line.py", "    return torch.utils", f"{download}    Path('vocabulary').read_text()\n    return torch.utils")
    plain_run(LINE)
    write(STEEPER, "points/training")
    assert "test_a" in plain_run(LINE)
    assert weight() == approx(by_hand((6, 1), slope=3))
    assert plain_run(LINE) == []
