"""Several people use one remote: whose results are taken, who writes, and what may be cleaned."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from safetensors.torch import save

import toys
from editing import (
    COSTLY,
    LINE,
    by_hand,
    metric,
    plain_run,
    steps_trained,
    weight,
)
from harness import (
    STORE,
    command,
    config,
    elsewhere,
    plan,
    stop_at,
    train,
    write,
)
from remotes import GAIN, PLAIN, SLOPE, TWO, clone, manifests, pulled, shared, steps_in, with_remote
from stagewise.errors import StagewiseError
from stagewise.provenance.made_from import MadeFrom
from stagewise.remote.connection import Remote
from stagewise.remote.leases import Leases
from stagewise.store.folders import Store


@pytest.mark.parametrize(
    ("change", "rules", "expected"),
    [
        (("line.py", "a picture", "a drawing"), [], by_hand((6, 1))),
        (GAIN, ["train_a", "train_b"], by_hand((6, 2))),
        (SLOPE, ["train_a", "train_b"], by_hand((6, 1), slope=3)),
    ],
    ids=["unreached code", "code", "data"],
)
def test_a_result_is_taken_only_for_the_same_code_and_data(remote, change, rules, expected):
    settings = with_remote(TWO, remote)
    with clone("first"):
        shared(settings)
    with clone("second", change):
        pulled(settings)
        assert [rule for rule in plain_run(settings) if rule.startswith("train")] == rules
        assert weight("b") == pytest.approx(expected)
        command("push")
    for name, edits, value in (("third", [change], expected), ("fourth", [], by_hand((6, 1)))):
        with clone(name, *edits):
            pulled(settings)
            assert plain_run(settings) == []
            assert weight("b") == pytest.approx(value)


DOWNLOAD = """

def downloaded(split, root="."):
    file = Path(root, "ca" + "che", split)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("1 2\\n2 4\\n")
    return points(split, file.parent)
"""


@pytest.mark.parametrize("arguments", [{"root": "store"}, {}], ids=["in a named folder", "at a computed path"])
def test_data_that_the_code_downloads_counts_if_another_machine_has_other_bytes(remote, arguments):
    settings = with_remote(config(LINE, data={"_target_": "line.downloaded", **arguments}), remote)
    code, file = (
        ("line.py", "def plot_curves():", DOWNLOAD + "def plot_curves():"),
        f"{arguments.get('root', '.')}/cache/training",
    )
    with clone("first", code):
        shared(settings)
    for name, text, slope in (("empty", None, 2), ("copied", "1 2\n2 4\n", 2), ("other", "1 3\n2 6\n", 3)):
        with clone(name, code):
            if text:
                write(text, file)
            pulled(settings)
            assert ("train_a" in plain_run(settings)) == (slope == 3)
            assert weight() == pytest.approx(by_hand((6, 1), slope=slope))
    with clone("first"):
        write("1 4\n2 8\n", file)
        plain_run(settings)
        assert weight() == pytest.approx(by_hand((6, 1), slope=4))


def test_results_of_different_code_that_got_one_name_both_stay(remote):
    settings = with_remote(LINE, remote)
    for name, edits in (("first", []), ("second", [GAIN])):
        with clone(name, *edits):
            shared(settings)
    assert len({one["folder"] for one in manifests(remote)}) == 1
    with clone("first", GAIN):
        pulled(settings)
        assert plain_run(settings) == []
        assert weight() == pytest.approx(by_hand((6, 2)))


def test_an_evaluation_with_other_code_is_not_taken(remote):
    settings = with_remote(LINE, remote)
    with clone("first"):
        shared(settings)
        expected = 2 * metric()
    with clone("second", ("line.py", ".abs().mean()", ".abs().mean() * 2")):
        pulled(settings)
        assert plain_run(settings) == ["validate_a", "test_a"]
        assert metric() == pytest.approx(expected)


@pytest.mark.parametrize("shell", ["cp ${result:a}/test.json ${out}", "cd ${result:a}; cp test.json ${out}"])
def test_a_task_is_taken_only_with_the_evaluation_that_it_has_read(remote, shell):
    settings = with_remote(config(LINE, tasks={"score": {"shell": shell}}), remote)
    with clone("first"):
        shared(settings)
        expected = metric()
    doubled = ("line.py", ".abs().mean()", ".abs().mean() * 2")
    for name, edits, runs in (("same", [], False), ("edited", [doubled], True), ("edited too", [doubled], False)):
        with clone(name, *edits):
            pulled(settings)
            assert ("task_score" in plain_run(settings)) == runs
            assert metric(stage="score") == pytest.approx(expected * (1 + len(edits)))
            command("push")


def test_costly_work_of_other_code_is_asked_about_and_a_keep_travels(remote):
    settings = with_remote(COSTLY, remote)
    with clone("first"):
        stop_at(settings, 4)
        command("push")
    with clone("second", GAIN):
        assert "is outdated: GAIN in line.py changed" in pulled(settings)
        with pytest.raises(StagewiseError, match="stagewise keep"):
            plain_run(settings)
        command("keep")
        shared(settings)
        assert steps_trained() == [5, 6]
    for name in ("first", "third"):
        with clone(name, GAIN):
            pulled(settings)
            assert plain_run(settings) == []
            assert weight() == pytest.approx(by_hand((4, 1), (2, 2)))


def test_a_keep_that_redo_has_undone_does_not_come_back(remote):
    settings = with_remote(COSTLY, remote)
    with clone("first"):
        plain_run(settings)
    with clone("first", GAIN):
        command("keep")
        command("push")
    with clone("second", GAIN):
        assert "kept despite" in pulled(settings)
        command("redo", "a")
        command("pull")
        plain_run(settings)
        assert weight() == pytest.approx(by_hand((6, 2)))


@pytest.mark.parametrize("stopped_at", [None, 4], ids=["finished", "unfinished"])
def test_a_colleagues_keep_does_not_override_a_redo(remote, stopped_at):
    settings = with_remote(COSTLY, remote)
    with clone("first"):
        stop_at(settings, stopped_at) if stopped_at else plain_run(settings)
        command("push")
    with clone("second", GAIN):
        pulled(settings)
        command("redo")
    with clone("first", GAIN):
        command("keep")
        shared(settings)
    with clone("second"):
        command("pull")
        plain_run(settings)
        assert weight() == pytest.approx(by_hand((6, 2)))


def test_a_colleagues_redo_does_not_replace_a_kept_result(remote):
    settings = with_remote(COSTLY, remote)
    with clone("first"):
        shared(settings)
    with clone("second", GAIN):
        pulled(settings)
        command("redo")
        shared(settings)
    with clone("first", GAIN):
        command("keep")
        command("pull")
        assert plain_run(settings) == []
        assert weight() == pytest.approx(by_hand((6, 1)))


def test_a_model_comes_home_without_its_data(remote):
    tasks = {"copy": {"shell": "cp -r ${vars.source}/. ${out}", "push": False}}
    data = {"_target_": "line.points", "folder": "${result:copy}"}
    settings = with_remote(config(COSTLY, data=data, tasks=tasks, vars={"source": "points"}), remote)
    with clone("cluster"):
        shared(settings)
        expected = metric()
    with clone("home"):
        shutil.rmtree("points")
        assert 'Task "copy" is outdated' in pulled(settings, "a")
        assert (weight(), metric()) == (pytest.approx(by_hand((6, 1))), expected)
        assert "The remote has no files of copy" in command("pull", "copy", ok=False)
    with clone("colleague"):
        pulled(settings)
        assert plain_run(settings) == ["task_copy"]


def test_without_the_data_the_closest_result_is_pulled(remote):
    settings = with_remote(LINE, remote)
    for name, edits in (("other", [GAIN]), ("mine", []), ("third", [("line.py", "GAIN = 1.0", "GAIN = 3.0")])):
        with clone(name, *edits):
            remote.exists() and pulled(settings)
            shared(settings)
    for name, edits, gain in (("home", [], 1), ("other home", [GAIN], 2)):
        with clone(name, *edits):
            shutil.rmtree("points")
            assert "GAIN" not in pulled(settings, "a")
            assert weight() == pytest.approx(by_hand((6, gain)))


PREPARING = """
def prepare(out, writes):
    for split in ("training", "validation", "test"):
        Path("pre" + "pared").mkdir(exist_ok=True)
        file = Path("pre" + "pared", split + ".log" * (writes == "logs"))
        file.write_text(Path("points", split).read_text())
        writes in ("caches", "checked files") and file.read_text()


"""


@pytest.mark.parametrize("writes", ["files", "checked files", "caches", "logs"])
def test_a_task_runs_again_for_the_files_that_it_wrote_outside_its_folder(remote, writes):
    tasks = {"prepare": {"run": {"_target_": "line.prepare", "writes": writes}}}
    data = {"_target_": "line.points", "folder": "prepared" if "files" in writes else "points"}
    settings = with_remote(config(LINE, tasks=tasks, data=data, version="${result:prepare}"), remote)
    code = ("line.py", "def plot_curves():", PREPARING + "def plot_curves():")
    with clone("first", code):
        shared(settings)
    with clone("second", code):
        pulled(settings)
        assert ("task_prepare" in plain_run(settings)) == ("files" in writes)
        assert weight() == pytest.approx(by_hand((6, 1)))


def test_a_new_machine_downloads_the_version_that_the_stage_began_with(remote, hub):
    def upload():
        return hub.commit("org/net", {"model.safetensors": save(toys.Net().state_dict())})

    first = upload()
    settings = with_remote(config(PLAIN, init="hf://org/net"), remote)
    with elsewhere("first"):
        stop_at(settings, 4)
        command("push")
    upload()
    with elsewhere("second"):
        pulled(settings)
        train(settings)
        assert json.loads(next(Path("results/_store/sources").glob("*/source.json")).read_text())["commit"] == first


def leases_of(machine, remote):
    with elsewhere(machine):
        connection = Remote(Store(Path("results").absolute()), str(remote))
        connection.connect(writes=True)
        return Leases(connection)


def test_a_lease_has_one_holder_until_it_is_released_or_runs_out(remote):
    first, second = leases_of("first", remote), leases_of("second", remote)
    assert first.claim("f", MadeFrom()) is None
    assert second.claim("f", MadeFrom()).store_id == first.store_id
    first.release("f")
    assert second.claim("f", MadeFrom()) is None
    os.utime(remote / "leases/f/2", (time.time() - 181,) * 2)
    assert first.claim("f", MadeFrom()) is None
    assert second.claim("f", MadeFrom()).store_id == first.store_id


def test_a_copy_of_a_store_is_another_writer(remote):
    first = leases_of("first", remote)
    assert first.claim("f", MadeFrom()) is None
    shutil.copytree("first", "copy")
    assert leases_of("copy", remote).claim("f", MadeFrom()) is not None


def test_clean_removes_only_this_stores_old_results_and_old_parts(remote):
    def with_rate(rate):
        return with_remote(config(PLAIN, optimizer={"_target_": "torch.optim.SGD", "lr": rate}), remote)

    with elsewhere("colleague"):
        shared(with_rate(0.1))
    with elsewhere("mine"):
        shared(with_rate(0.05))
    with elsewhere("reader"):
        pulled(with_rate(0.05))
    with elsewhere("mine"):
        shared(with_rate(0.2))
        old = plan(with_rate(0.2)).stages[0].fingerprint
        stop_at(with_rate(0.3), 10)
        command("push")
        shared(with_rate(0.3))
        for name, age in (("0" * 16, 25 * 3600), ("1" * 16, 3600)):
            write("part", remote / f"files/{name}/{'a' * 32}.0")
            os.utime(remote / f"files/{name}/{'a' * 32}.0", (time.time() - age,) * 2)
        before = sorted(remote.rglob("*"))
        listed = command("clean", "--remote")
        assert sorted(remote.rglob("*")) == before
        assert [line.split("  ")[-1] for line in listed.splitlines()[:-1] if old in line] == ["old result of toy/a"]
        command("clean", "--remote", "--delete")
        assert "nothing to clean" in command("clean", "--remote")
        assert STORE.folder(old).final_checkpoint()
    assert len(manifests(remote)) == 3
    assert steps_in(remote) == [[], [], []]
    assert {path.parent.name for path in remote.glob("files/*/*")} - {one["folder"] for one in manifests(remote)} == {
        "1" * 16
    }
    for rate in (0.05, 0.1, 0.3):
        with elsewhere(f"new {rate}"):
            pulled(with_rate(rate))
            assert plain_run(with_rate(rate)) == []
