"""A cache that the user's code keeps is not used once the code that built it has been edited."""

import shutil
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from editing import LINE, by_hand, edit, plain_run, status, weight
from harness import command, config, write
from stagewise.errors import StagewiseError
from stagewise.store import cleaning, own_files

pytestmark = pytest.mark.slow

COMMON = """
import functools, urllib.request

SCALE = 1.0
CACHE = Path("ca" + "che")


def rows_of(split):
    return torch.stack(points(split).tensors) * torch.tensor([1.0, SCALE])[:, None, None]


def save(rows, split):
    CACHE.mkdir(exist_ok=True)
    torch.save(rows, CACHE / "partial")
    (CACHE / "partial").rename(CACHE / split)


def load(split):
    return torch.utils.data.TensorDataset(*torch.load(CACHE / split))
"""
FUNCTION = """
def cached(split):
    if not (CACHE / split).exists():
        save(rows_of(split), split)
    return load(split)
"""
DECORATOR = """
def on_disk(build):
    @functools.wraps(build)
    def wrapper(split):
        if not (CACHE / split).exists():
            save(build(split), split)
        return load(split)

    return wrapper


@on_disk
def cached(split):
    return rows_of(split)
"""
SUBCLASS = """
class Base(torch.utils.data.TensorDataset):
    def __init__(self, split):
        if not (CACHE / split).exists():
            save(self.build(split), split)
        super().__init__(*load(split).tensors)


class cached(Base):
    def build(self, split):
        return rows_of(split)
"""
ARGUMENT = """
class Builder:
    def __call__(self, split):
        return rows_of(split)


def cached(split, build):
    if not (CACHE / split).exists():
        save(build(split), split)
    return load(split)
"""
POOL = """
def cached(split):
    import concurrent.futures

    if not (CACHE / split).exists():
        CACHE.mkdir(exist_ok=True)
        with concurrent.futures.KIND(1) as pool:
            pool.submit(torch.save, rows_of(split).clone(), CACHE / split).result()
    return load(split)
"""
HABITS = {"function": FUNCTION, "decorator": DECORATOR, "subclass": SUBCLASS, "argument": ARGUMENT}
HABITS |= {kind: POOL.replace("KIND", kind) for kind in ("ThreadPoolExecutor", "ProcessPoolExecutor")}
CACHED = config(LINE, data={"_target_": "line.cached"})
LATER = config(CACHED, seed=1)
STALE = r"stale: .*cache/training.* SCALE in line\.py changed"


def with_cache(code=FUNCTION):
    edit("line.py", "def plot_curves():", f"{COMMON}\n{code}\n\ndef plot_curves():")


def make_steeper():
    edit("line.py", "SCALE = 1.0", "SCALE = 1.5")


@pytest.mark.parametrize("habit", HABITS)
def test_an_edit_of_what_built_a_cache_stops_its_reader_until_it_is_removed(habit):
    with_cache(HABITS[habit])
    chosen = config(CACHED, data={"_target_": "line.cached", "build": {"_target_": "line.Builder"}})
    chosen = chosen if habit == "argument" else CACHED
    plain_run(chosen)
    make_steeper()
    for settings in (chosen, config(chosen, seed=1)):
        with pytest.raises(StagewiseError, match=STALE):
            plain_run(settings)
    shutil.rmtree("cache")
    plain_run(settings)
    assert weight() == approx(by_hand((6, 1), slope=3))


def test_the_error_names_all_that_the_code_has_built_and_all_that_has_changed():
    with_cache()
    plain_run(CACHED)
    make_steeper()
    write("1 1\n2 2\n", "points/training")
    files, changes = "cache/test, cache/training, cache/validation", "points/training changed, SCALE in line.py changed"
    with pytest.raises(StagewiseError, match=f"stale: {files}. Since your code wrote it, {changes}."):
        plain_run(LATER)


def test_the_error_names_the_folder_of_many_files():
    many = "        for shard in range(9):\n            save(rows_of(split), f'{split}{shard}')\n"
    with_cache(FUNCTION.replace("    return load", f"{many}    return load"))
    plain_run(CACHED)
    make_steeper()
    with pytest.raises(StagewiseError, match=r"stale: 30 files in cache/\. "):
        plain_run(LATER)


@pytest.mark.parametrize("ending", ["finishes", "fails", "is killed"])
def test_touch_accepts_one_edit(ending, monkeypatch):
    with_cache()
    with monkeypatch.context() as patches:
        if ending == "is killed":
            patches.setattr(own_files, "_close", lambda *_: None)
        if ending == "fails":
            edit(
                "line.py",
                "    return torch.utils.data.TensorDataset(*torch",
                "    return 1 / 0 or TensorDataset(*torch",
            )
            with pytest.raises(ZeroDivisionError):
                plain_run(CACHED)
            edit("line.py", "1 / 0 or ", "torch.utils.data.")
        else:
            plain_run(CACHED)
    make_steeper()
    with pytest.raises(StagewiseError, match=STALE):
        plain_run(LATER)
    for file in Path("cache").iterdir():
        file.touch()
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 1)))
    edit("line.py", "SCALE = 1.5", "SCALE = 2.5")
    with pytest.raises(StagewiseError, match=STALE):
        plain_run(LATER)


def test_other_edits_stop_nothing_even_after_a_clean(monkeypatch):
    with_cache()
    plain_run(CACHED)
    monkeypatch.setattr(cleaning, "_SNAPSHOT_SECONDS", -1)
    command("clean", "--delete")
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    edit("line.py", "def rows_of(split):", "def rows_of(split):  # a comment")
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 2)))


def test_a_stage_whose_own_code_only_reads_the_cache_follows_an_edit_of_its_builder():
    with_cache()
    plain_run(CACHED)
    reader = config(LINE, data={"_target_": "line.load"})
    plain_run(reader)
    assert plain_run(reader) == []
    make_steeper()
    assert status()["outdated_because"] == ["SCALE in line.py changed"]
    shutil.rmtree("cache")
    plain_run(CACHED)
    plain_run(reader)
    assert weight() == approx(by_hand((6, 1), slope=3))


RENEWING = """
def cached(split):
    if not (CACHE / split).exists() or not torch.equal(torch.load(CACHE / split), rows_of(split)):
        save(rows_of(split), split)
    return load(split)
"""
DOWNLOADING = """
def cached(split):
    if not (CACHE / split).exists():
        CACHE.mkdir(exist_ok=True)
        urllib.request.urlretrieve(Path("points", split).absolute().as_uri(), CACHE / split)
    inputs, targets = points(split, CACHE).tensors
    return torch.utils.data.TensorDataset(inputs, SCALE * targets)
"""


@pytest.mark.parametrize("code", [RENEWING, DOWNLOADING], ids=["renews its cache", "only downloads"])
def test_code_is_not_stopped_if_it(code):
    with_cache(code)
    plain_run(CACHED)
    make_steeper()
    plain_run(LATER)
    assert weight() == approx(by_hand((6, 1), slope=3))


SCRIPT = """
import pathlib, sys

SCALE = 1
cache = pathlib.Path("ca" + "che")
if not cache.exists():
    cache.write_text(str(2 * SCALE))
pathlib.Path(sys.argv[1], "slope").write_text(cache.read_text())
"""


@pytest.mark.parametrize("program", ["prepare.py", "-m prepare"])
def test_the_same_holds_for_the_script_of_a_task(program):
    Path("prepare.py").write_text(SCRIPT)
    chosen = config(LINE, tasks={"prepare": {"shell": f"python {program} ${{out}}"}})
    plain_run(chosen)
    edit("prepare.py", "SCALE = 1", "SCALE = 3")
    with pytest.raises(StagewiseError, match=r"stale: cache\. .* SCALE in prepare\.py changed"):
        plain_run(chosen)
    Path("cache").unlink()
    plain_run(chosen)
    assert [file.read_text() for file in Path("results/toy").rglob("*/slope")] == ["6"]
