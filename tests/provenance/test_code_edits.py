"""An edit of the code reruns what has reached it, and nothing else."""

import json
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from editing import LINE, by_hand, edit, metric, plain_run, status, steps_trained, weight
from harness import STORE, command, config, plan, run_job, stop_at, write
from stagewise import StagewiseError
from stagewise.provenance.reachability import Module, Reach, code_changes
from stagewise.report.page import write_report
from stagewise.store.plans import load_plan, save_plan
from stagewise.workflow.planning import read_plan

ALL = ["train_a", "convert_a", "validate_a", "test_a"]


def test_an_edit_of_the_model_trains_again_and_undoing_it_runs_nothing(caplog):
    plain_run(LINE)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    assert plain_run(LINE) == ALL
    assert 'Stage "a" is outdated: GAIN in line.py changed' in caplog.text
    assert weight() == approx(by_hand((6, 2)))
    edit("line.py", "GAIN = 2.0", "GAIN = 1.0")
    assert plain_run(LINE) == []
    assert weight() == approx(by_hand((6, 1)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def plot_curves", "class Other(torch.nn.Linear):\n    pass\n\n\ndef plot_curves"),
        ('"curves"', '"other curves"'),
        ('"a picture"', '"another picture"'),
        ("A line through", "A straight line through"),
        ("return GAIN * inputs", "# times the gain\n    return (GAIN\n        * inputs)"),
        ("import torch\n", "import math\nimport torch\n"),
    ],
)
def test_what_a_result_cannot_reach_is_no_edit(old, new):
    plain_run(LINE)
    edit("line.py", old, new)
    assert plain_run(LINE) == []


def test_an_edit_of_a_metric_evaluates_again_and_trains_nothing():
    chosen = config(LINE, validation={"every_steps": 2})
    plain_run(chosen)
    before = metric()
    edit("line.py", ".abs().mean()", ".abs().mean() * 10")
    assert (status()["state"], status()["outdated_because"][0]) == ("outdated", "validate_a: error in line.py changed")
    assert plain_run(chosen) == ["validate_a", "test_a"]
    assert metric() == approx(10 * before)
    edit("line.py", " * 10", "")
    assert plain_run(chosen) == []
    assert metric() == before


def test_a_metric_that_training_steers_by_counts_for_the_stage():
    chosen = config(LINE, validation={"every_steps": 2}, select="best", score={"error": "min"})
    plain_run(chosen)
    edit("line.py", ".abs().mean()", ".abs().mean() * -1")
    assert "train_a" in plain_run(chosen)
    assert weight() == approx(by_hand((2, 1)))


def test_steps_under_an_edit_never_stand_for_the_first_code():
    stop_at(LINE, 3)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 2)))
    edit("line.py", "GAIN = 2.0", "GAIN = 1.0")
    plain_run(LINE)
    assert steps_trained() == [4, 5, 6]
    assert weight() == approx(by_hand((6, 1)))


def test_a_longer_stage_does_not_go_on_from_steps_of_other_code():
    plain_run(LINE)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    plain_run(config(LINE, stages=[{"name": "a", "steps": 8}]))
    assert weight() == approx(by_hand((8, 2)))


def test_the_record_outlasts_stage_json():
    plain_run(LINE)
    Path("results/toy/a/stage.json").unlink()
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 2)))


@pytest.mark.parametrize(
    "way",
    [
        "__import__('importlib').import_module('plug' + 'ins.gain').VALUE",
        "(__import__('sys').path.insert(0, 'plugins'), __import__('gain').VALUE)[1]",
        "__import__('runpy').run_path('plugins/' + 'gain.py')['VALUE']",
    ],
)
def test_code_that_is_found_by_a_computed_name_counts(way, monkeypatch):
    write("VALUE = 1.0\n", "plugins/gain.py")
    edit("line.py", "GAIN = 1.0", f"GAIN = {way}")
    plain_run(LINE)
    assert plain_run(LINE) == []
    write("VALUE = 3.0\n", "plugins/gain.py")
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 3)))


@pytest.mark.parametrize(
    "shell", ["python count.py > ${out}/n", "bash count.sh > ${out}/n", "python -m count > ${out}/n"]
)
def test_a_commands_scripts_count_with_what_they_import(shell):
    write("from amounts import N\nif __name__ == '__main__':\n    print(N)\n", "count.py")
    write("N = 1\nUNUSED = 0\n", "amounts.py")
    write("python count.py\n", "count.sh")
    chosen = config(LINE, tasks={"t": {"shell": shell}}, stages=[{"name": "a", "steps": 0}])
    plain_run(chosen)
    edit("amounts.py", "UNUSED = 0", "UNUSED = 5")
    assert plain_run(chosen) == []
    edit("amounts.py", "N = 1", "N = 2")
    assert plain_run(chosen) == ["task_t"]
    edit("count.py", "print(N)", "print(N + 1)")
    assert plain_run(chosen) == ["task_t"]
    assert Path("results/toy/t/n").read_text() == "3\n"


def test_a_shell_script_runs_as_the_snapshot_has_it_and_its_comments_are_no_edit():
    write('#!/bin/bash\nsource "$(dirname "$0")/inner.sh"\necho $N\n', "tools/outer.sh")
    write("N=1\n", "tools/inner.sh")
    chosen = config(LINE, tasks={"t": {"shell": "bash tools/outer.sh > ${out}/n"}}, stages=[{"name": "a", "steps": 0}])
    queued = load_plan(save_plan(STORE, plan(chosen)))
    write("N=2\n", "tools/inner.sh")
    run_job("task", queued.tasks[0])
    assert (STORE.folder(queued.tasks[0].fingerprint).path / "files/n").read_text() == "1\n"
    assert sorted(path.name for path in Path("tools").iterdir()) == ["inner.sh", "outer.sh"]
    plain_run(chosen)
    assert Path("results/toy/t/n").read_text() == "2\n"
    write("# The number.\n\nN=2\n", "tools/inner.sh")
    assert plain_run(chosen) == []


def test_a_task_follows_the_evaluation_that_it_has_read():
    tasks = {
        "reads": {"run": {"_target_": "chores.read_folder", "folder": "${result:a}"}},
        "names": {"run": {"_target_": "chores.read_loss", "file": "${result:a}/test.json"}},
    }
    plain_run(config(LINE, tasks=tasks))
    write("1 5\n2 5\n", "points/validation")
    assert plain_run(config(LINE, tasks=tasks)) == ["validate_a", "task_reads"]
    loss = json.loads(Path("results/toy/a/validation.json").read_text())["metrics"]["loss"]
    assert status(0, "tasks")["metrics"] == {"value": loss}
    write("1 5\n2 5\n", "points/test")
    assert plain_run(config(LINE, tasks=tasks)) == ["test_a", "task_names"]


def test_continue_refuses_a_stage_whose_model_the_code_no_longer_builds():
    plain_run(LINE)
    further = config(LINE, name="further", **{"continue": str(Path("results/toy/a").resolve())})
    assert "train_a" in plain_run(further)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    with pytest.raises(StagewiseError, match="not the one that the code builds now"):
        plain_run(further)


@pytest.mark.slow
def test_seeds_that_share_a_stage_give_it_no_deviation():
    stages = [{"name": "base", "steps": 2}, {"name": "tune", "steps": 1}]
    plain_run(config(LINE, stages=stages, sweep={"stages.tune.seed": [0, 1, 2]}))
    write_report(STORE, read_plan(STORE))
    rows = Path("results/toy/summary.csv").read_text().splitlines()
    assert {row.split(",")[0] for row in rows if "3 seeds" in row} == {"tune"}


@pytest.mark.slow
def test_a_sweep_names_one_cause_for_all_variants():
    chosen = config(LINE, sweep={"seed": [0, 1]})
    plain_run(chosen)
    edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
    assert command("status").count("is outdated: GAIN in line.py changed") == 2
    plain_run(chosen)
    assert [weight(f"seed={seed}/a") for seed in (0, 1)] == approx([by_hand((6, 2))] * 2)


def changes(before, after, root="m.f"):
    def reach(files):
        files = {"m": files} if isinstance(files, str) else files
        modules = {name: Module(name, f"{name}.py", text.encode()) for name, text in files.items()}
        return Reach(modules.get, [root], modules)

    return code_changes(reach(before), reach(after))


@pytest.mark.parametrize(
    ("code", "old", "new"),
    [
        ("def f(x=1): pass", "x=1", "x=2"),
        ("class B:\n    k = 1\nclass f(B): pass", "k = 1", "k = 2"),
        ("from math import sin as g\ndef f(): return g(1)", "sin", "cos"),
        ("import torch\ntorch.manual_seed(1)\ndef f(): pass", "(1)", "(2)"),
        ("T = {}\nT['k'] = 1\ndef f(): return T", "= 1", "= 2"),
        ("def f(): return globals()['g']()\ndef g(): return 1", "return 1", "return 2"),
        (
            "R = {}\ndef r(c): R[c.__name__] = c\n@r\ndef g(): return 1\ndef f(): return R['g']()",
            "return 1",
            "return 2",
        ),
        ("class B: pass\nclass C(B):\n    k = 1\ndef f(): return B.__subclasses__()", "k = 1", "k = 2"),
        ("class f:\n    def plot(self): return 1\n    def run(self): return self.plot()", "return 1", "return 2"),
        ("def f(): return max(1)", "def f", "def max(x): return x\ndef f"),
        ("class f:\n    pass\nf.k = 1", "= 1", "= 2"),
    ],
)
def test_each_way_to_reach_a_definition_makes_its_edit_count(code, old, new):
    assert changes(code, code) == []
    assert changes(code, code.replace(old, new))


def test_a_definition_that_eval_finds_through_a_star_import_counts():
    files = {"m": "from other import *\ndef f(name): return eval(name)()", "other": "def g(): return 1"}
    assert changes(files, {**files, "other": "def g(): return 2"}) == ["g in other.py changed"]


def test_what_a_script_prints_and_the_style_of_its_pictures_count():
    assert changes("print(1)", "print(2)", root="m:main")
    assert not changes("print(1)\ndef f(): pass", "print(2)\ndef f(): pass")
    style = "import matplotlib.pyplot as plt\nplt.style.use('{}')\ndef f(): pass\ndef draw(): plt.plot()"
    assert changes(style.format("a"), style.format("b"), root="m.draw")
    assert not changes(style.format("a"), style.format("b"))


def test_moving_a_definition_to_another_file_is_no_edit():
    moved = {"m": "from other import g\ndef f(): return g()", "other": "def g(): return 1"}
    assert changes("def g(): return 1\ndef f(): return g()", moved) == []
