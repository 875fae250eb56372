"""Costly work waits for `stagewise keep` or `stagewise redo`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from pytest import approx  # noqa: PT013

from editing import (
    COSTLY,
    LINE,
    by_hand,
    edit,
    forget_project_modules,
    metric,
    plain_run,
    status,
    steps_trained,
    weight,
)
from harness import STORE, command, config, plan, stop_at, train_here, write
from stagewise import StagewiseError
from stagewise.errors import ConfigError
from stagewise.report.page import write_report
from stagewise.store.attempts import Attempt, save_attempt
from stagewise.workflow.planning import read_plan

TWO = config(COSTLY, stages=[{"name": "a", "steps": 3}, {"name": "b", "steps": 3}])


def set_gain(old, new):
    edit("line.py", f"GAIN = {old}.0", f"GAIN = {new}.0")


def assert_asks(settings, cause="GAIN in line.py changed"):
    with pytest.raises(StagewiseError, match=f"(?s){cause}.*stagewise redo.*stagewise keep"):
        plain_run(settings)


def report():
    write_report(STORE, read_plan(STORE))
    return Path("results/toy/report.html").read_text()


@pytest.mark.slow
def test_what_is_built_on_an_outdated_result_counts_towards_the_limit():
    tasks = {"t": {"shell": "for split in training validation test; do cp points/test ${out}/$split; done"}}
    data = {"_target_": "line.points", "folder": "${result:t}"}
    chosen = config(LINE, tasks=tasks, data=data)
    plain_run(chosen)
    save_attempt(STORE.folder(plan(chosen).stages[0].fingerprint), Attempt(number=1, seconds=601))
    write("1 3\n2 6\n", "points/test")
    assert_asks(chosen, "points/test changed")
    assert status()["outdated_because"] == ["what it was built on is outdated"]
    assert "train_a" in plain_run(config(chosen, ask_after_minutes=11))


@pytest.mark.slow
def test_redo_computes_again_and_the_old_result_stays():
    plain_run(TWO)
    set_gain(1, 2)
    assert_asks(TWO)
    assert weight("b") == approx(by_hand((6, 1)))
    command("redo")
    plain_run(TWO)
    assert weight("b") == approx(by_hand((6, 2)))
    set_gain(2, 1)
    assert plain_run(TWO) == []
    assert weight("b") == approx(by_hand((6, 1)))


@pytest.mark.slow
def test_keep_lets_finished_results_stand_until_the_next_edit():
    plain_run(TWO)
    set_gain(1, 2)
    assert "GAIN in line.py changed" in command("keep")
    assert plain_run(TWO) == []
    assert (status()["state"], status()["kept_over"]) == ("done", ["GAIN in line.py changed"])
    assert "GAIN in line.py changed" in report()
    set_gain(2, 1)
    assert plain_run(TWO) == []
    set_gain(1, 3)
    assert_asks(TWO)


@pytest.mark.slow
def test_a_fix_for_a_crash_costs_one_command_and_no_step():
    chosen = config(COSTLY, checkpoint={"every_steps": 1})
    bug = "SEEN = []\n\n\ndef scaled(inputs):\n    SEEN.append(0)\n    assert len(SEEN) < 5\n"
    edit("line.py", "def scaled(inputs):\n", bug)
    with pytest.raises(AssertionError):
        plain_run(chosen)
    edit("line.py", "    assert len(SEEN) < 5\n", "")
    assert_asks(chosen, "scaled in line.py changed")
    command("keep")
    plain_run(chosen)
    assert steps_trained() == [5, 6]
    assert weight() == approx(by_hand((6, 1)))
    assert plain_run(chosen) == []


@pytest.mark.slow
def test_a_stage_of_two_versions_says_so_and_never_stands_for_the_older():
    stop_at(COSTLY, 4)
    set_gain(1, 2)
    command("keep", "a")
    plain_run(COSTLY)
    assert weight() == approx(by_hand((4, 1), (2, 2)))
    assert [(span["from_step"], span["changes"]) for span in status()["spans"]] == [
        (0, []),
        (4, ["GAIN in line.py changed"]),
    ]
    assert "from step 4" in command("status")
    assert "from step 4" in report()
    set_gain(2, 1)
    assert_asks(COSTLY)
    command("redo")
    plain_run(COSTLY)
    assert weight() == approx(by_hand((6, 1)))


@pytest.mark.slow
def test_one_stage_is_kept_and_the_next_is_done_again():
    plain_run(TWO)
    edit("line.py", "return GAIN * inputs", "return inputs * GAIN")
    command("keep", "a")
    assert_asks(TWO, 'Stage "b" is outdated')
    command("redo", "b")
    plain_run(TWO)
    assert steps_trained() == [4, 5, 6]


@pytest.mark.slow
def test_either_decision_can_be_taken_back():
    plain_run(COSTLY)
    set_gain(1, 2)
    command("redo")
    command("keep")
    assert plain_run(COSTLY) == []
    command("redo", "a")
    plain_run(COSTLY)
    assert weight() == approx(by_hand((6, 2)))


def test_keeping_a_stage_does_not_keep_the_number_of_an_old_metric():
    chosen = config(LINE, ask_after_minutes=5)
    plain_run(chosen)
    before = metric()
    edit("line.py", "return GAIN * inputs", "return inputs * GAIN")
    edit("line.py", ".abs().mean()", ".abs().mean() * 10")
    command("keep")
    assert plain_run(chosen) == ["validate_a", "test_a"]
    assert metric() == approx(10 * before)


def test_a_kept_stage_can_be_made_longer():
    plain_run(COSTLY)
    edit("line.py", "return GAIN * inputs", "return inputs * GAIN")
    command("keep")
    plain_run(config(COSTLY, stages=[{"name": "a", "steps": 8}]))
    assert steps_trained() == [7, 8]
    assert [span["from_step"] for span in status()["spans"]] == [0, 6]


@pytest.mark.slow
def test_one_name_stands_for_all_variants_of_a_sweep():
    chosen = config(COSTLY, sweep={"seed": [0, 1, 2]})
    plain_run(chosen)
    set_gain(1, 2)
    assert_asks(chosen, "in 3 variants")
    command("redo", "seed=1/a")
    command("keep", "train_a_seed_0", "seed=2/a")
    plain_run(chosen)
    assert "not outdated" in command("redo", "seed=1/a", ok=False)
    assert [weight(f"seed={seed}/a") for seed in range(3)] == approx([by_hand((6, gain)) for gain in (1, 2, 1)])


def test_a_wrong_name_and_a_wrong_limit_are_refused():
    plan(config(LINE, stages=[{"name": "base", "steps": 1}]))
    assert 'Did you mean "base"' in command("keep", "bsae", ok=False)
    assert "Nothing is outdated" in command("redo")
    for minutes in (-1, "soon", True):
        with pytest.raises(ConfigError, match=r"config.yaml:\d+: ask_after_minutes"):
            plan(config(LINE, ask_after_minutes=minutes))


def test_other_packages_outdate_nothing_and_the_step_is_recorded(project, monkeypatch):
    def install(version):
        shutil.rmtree("site-packages", ignore_errors=True)
        write("", "site-packages/gizmo.py")
        write(f"Name: gizmo\nVersion: {version}\n", f"site-packages/gizmo-{version}.dist-info/METADATA")

    install("1.0")
    monkeypatch.syspath_prepend(project / "site-packages")
    edit("line.py", "import torch\n", "import gizmo\nimport torch\n")
    stop_at(COSTLY, 4)
    install("2.0")
    plain_run(COSTLY)
    assert steps_trained() == [5, 6]
    assert [(span["from_step"], span["changes"]) for span in status()["spans"]] == [(0, []), (4, ["gizmo 1.0 -> 2.0"])]
    assert "gizmo 1.0 -&gt; 2.0" in report()
    packages = json.loads(Path("results/toy/a/stage.json").read_text())["made_from"]["spans"][0]["packages"]
    assert packages["torch"] == sys.modules["torch"].__version__


class TestAnEarlierStep:
    BRANCHED = config(COSTLY, stages=[{"name": "a", "steps": 6}, {"name": "b", "parent": "a@3", "steps": 0}])

    def test_is_trained_again_with_the_stages_own_code(self):
        plain_run(COSTLY)
        set_gain(1, 2)
        command("keep")
        write(self.BRANCHED)
        forget_project_modules()
        train_here(read_plan(STORE).stage("a@3"))
        plain_run(self.BRANCHED)
        assert weight("b") == approx(by_hand((3, 1)))
        assert plain_run(self.BRANCHED) == []

    def test_is_refused_on_other_data(self):
        plain_run(COSTLY)
        write("1 3\n2 6\n", "points/training")
        command("keep")
        with pytest.raises(StagewiseError, match="cannot be trained as they were: points/training changed"):
            plain_run(self.BRANCHED)

    def test_is_refused_if_its_losses_are_not_those_of_the_log(self, monkeypatch):
        edit("line.py", "GAIN = 1.0", "GAIN = float(__import__('os').environ.get('GAIN', 1))")
        plain_run(COSTLY)
        monkeypatch.setenv("GAIN", "2")
        with pytest.raises(StagewiseError, match="at step 2, loss is .* was "):
            plain_run(self.BRANCHED)
