"""Branches, tasks and rules of one's own, under the real Snakemake."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from harness import command, config, result, run_all, uninterrupted, write
from running import make_project, snakemake, started

pytestmark = pytest.mark.slow

POINTS = {"points": {"run": {"_target_": "chores.write_points", "shift": 1}}}
NO_SPLITS = {"validation": None, "test": None}
STORED = {"_target_": "chores.StoredPoints", "folder": "${result:points}", "splits": NO_SPLITS}
BASE = {"name": "base", "steps": 6}
OWN_RULE = """
from stagewise.workflow import result_file

rule mine:
    input:
        result_file("base", "metrics.csv"),
        result_file("points", "shift.json"),
    output:
        "mine.txt",
    shell:
        "cat {input} > {output}"
"""


def test_a_branchs_failure_holds_up_no_other_and_forcing_reaches_all_that_depends_on_it():
    left, right = {"name": "left", "steps": 3}, {"name": "right", "parent": "base@4", "steps": 2}
    chosen = config(tasks=POINTS, data=STORED, stages=[BASE, left, right])
    make_project(chosen)
    Path("trouble").write_text("on_train_batch_start 7 bug")
    failed = snakemake(ok=False)
    assert 'Stage "left" failed: ValueError: the toy has a bug' in failed.output
    assert Path("results/toy/right/model.safetensors").exists()
    assert snakemake("results/toy/left/model.safetensors").jobs == {"train_left", "convert_left"}

    Path("offset").write_text("1")
    snakemake("--forcerun", "task_points", "--", "results/toy/right/checkpoint.ckpt")
    line = config(
        data={"_target_": "toys.Points", "shift": 2}, stages=[{**BASE, "steps": 4}, {"name": "right", "steps": 2}]
    )
    assert result("results/toy/right") == uninterrupted(line)
    assert {"train_base_at_4", "train_right"} < snakemake("-n", "--forcerun", "train_base").jobs


def test_a_killed_task_and_a_stopped_one_leave_nothing_that_counts():
    make_project(config(tasks=POINTS, data=STORED))
    Path("kill").touch()
    snakemake("results/toy/points", ok=False)
    assert not Path("results/toy/points").exists()
    assert json.loads(command("status", "--json"))["tasks"][0]["state"] == "interrupted"

    Path("hold").touch()
    with started("results/toy/points/shift.json") as run:
        run.wait_for(lambda: Path("pid").exists() and Path("pid").read_text())
        assert not Path("results/toy/points").exists()
        os.kill(run.process.pid, signal.SIGTERM)
        assert 'Task "points" was stopped' in run.wait(ok=False).output
    Path("hold").unlink()
    assert snakemake("task_points").jobs == {"task_points"}
    assert Path("results/toy/points/shift.json").read_text() == "1"


def test_a_rule_of_ones_own_follows_an_edit_and_its_undoing():
    first = config(tasks=POINTS, data=STORED, stages=[BASE])
    second = config(first, optimizer={**first["optimizer"], "lr": 0.1})
    make_project(first)
    with Path("Snakefile").open("a") as file:
        file.write(OWN_RULE)

    def mine(chosen):
        write(chosen)
        jobs = snakemake("mine").jobs
        assert Path("mine.txt").read_text() == Path("results/toy/base/metrics.csv").read_text() + "1"
        return jobs

    assert mine(first) == {"task_points", "train_base", "link_result_file", "mine"}
    assert mine(first) == set()
    assert mine(second) == {"train_base", "link_result_file", "mine"}
    assert mine(first) == {"link_result_file", "mine"}

    Path("Snakefile").write_text(Path("Snakefile").read_text().replace('"base"', '"bsae"'))
    assert re.search(r'result_file.*"bsae".*"base"', snakemake("-n", ok=False).output)


def test_a_longer_stage_leaves_its_branch_and_its_evaluations_alone():
    early = {"name": "early", "parent": "base@4", "steps": 2}
    chosen = config(stages=[BASE, early], evaluations={"curve": {"at": [2, 3]}})
    make_project(chosen)
    assert snakemake("-n", "evaluate_curve_base").jobs >= {"evaluate_curve_2_base", "evaluate_curve_3_base"}
    run_all(chosen)
    write(config(chosen, stages=[{**BASE, "steps": 9}, early]))
    assert snakemake("-n").jobs == {"train_base", "convert_base", "validate_base"}


def test_an_evaluation_and_a_branch_start_once_their_step_is_saved():
    stages = [{"name": "base", "steps": 12}, {"name": "side", "parent": "base@4", "steps": 2, "evaluations": None}]
    make_project(chosen := config(evaluations={"early": {"at": 4}}, stages=stages))
    Path("trouble").write_text("on_train_batch_start 9 wait")
    with started() as run:
        run.wait_for(Path("results/toy/base/evaluation-early-4.json").exists)
        run.wait_for(Path("results/toy/side/test.json").exists)
        assert json.loads(command("status", "--json"))["stages"][0]["state"] == "running"
        Path("waiting").unlink()
        run.wait()
    assert snakemake().jobs == set()
    assert result("results/toy/side") == uninterrupted(chosen)
