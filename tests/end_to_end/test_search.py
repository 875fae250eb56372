"""Searches under the real Snakemake."""

import json
import re
import signal
from pathlib import Path

import pytest

from harness import elsewhere, result
from running import make_project, snakemake, started
from search_setups import RATES, TPE, halving, leaders, outcomes, trained

pytestmark = pytest.mark.slow

OWN_RULES = """
from stagewise.workflow import SNAKEFILE, result_file

module stages:
    snakefile: str(SNAKEFILE)

use rule * from stages as my_*

rule mine:
    input:
        result_file("best", "config.yaml"),
        result_file("best/last", "test.json"),
    output:
        "mine.txt",
    shell:
        "cat {input} > {output}"

onstart:
    shell("echo start >> hooks")

onsuccess:
    shell("echo success >> hooks")
"""


def test_one_core_two_cores_and_kills_give_the_same_trials_and_the_same_winner():
    search = {"trials": 4, "at_once": 2, "sampler": TPE}
    settings = halving(
        2, sweep={"optimizer.lr": RATES}, search=search, callbacks=["toys.Saboteur"], checkpoint={"every_steps": 1}
    )
    with elsewhere("one core"):
        make_project(settings)
        assert "The best of 4 is trial=" in snakemake("--cores", "1").output
        expected = leaders(), result("results/toy/best/last"), Path("results/toy/best/config.yaml").read_text()

    make_project(settings)
    Path("trouble").write_text("on_train_batch_start 2 SIGKILL-all")
    snakemake(ok=False)
    with started() as run:  # between two phases, or just after
        run.wait_for(lambda: "Starting sample_2" in run.output)
    Path("trouble").write_text("on_train_batch_start 4 wait")
    with started() as run:
        run.wait_for(Path("waiting").exists)
        run.process.send_signal(signal.SIGTERM)
        run.wait_for(lambda: "Will exit after" in run.output)
        Path("waiting").unlink()
        assert "choose_best" not in run.wait(ok=False).jobs
    snakemake()
    assert (leaders(), result("results/toy/best/last"), Path("results/toy/best/config.yaml").read_text()) == expected
    assert "Nothing to be done" in snakemake().output


def test_a_failure_holds_up_the_choice_and_a_divergence_fails_no_run():
    models = [{"start": 0.0}, {"start": 2.0, "is_broken": True}, {"start": 1e30}]
    make_project(halving(1, sweep={"model": models}))
    assert {"promote_a", "train_last_place_1", "choose_best"} < snakemake("-n").jobs
    assert "train_last_place_1" in snakemake("--dag").output
    failed = snakemake(ok=False)
    assert trained(failed.jobs) == ["a_model_0", "a_model_1", "a_model_2"]
    assert re.findall(r'Stage "(.*)" failed', failed.output) == ["model=1/a"]
    assert 'The choice after "a" waits for the validation of model=1.' in failed.output

    Path("mended").touch()
    run = snakemake("test_last")
    assert trained(run.jobs) == ["a_model_1", "last_model_1"]
    assert Path("results/toy/model=1/last/test.json").exists()
    run = snakemake("--retries", "2", "--forcerun", "train_a_model_2")
    assert run.output.count("has diverged, so its variant comes last") == 1
    assert outcomes() == {"model=1": "best", "model=0": "dropped after a", "model=2": "diverged"}
    assert snakemake("-n").jobs == set()


def test_a_users_rule_can_need_the_winner_and_their_hooks_run_once():
    make_project(halving(1, sweep={"optimizer.lr": [0.01, 0.3]}))
    Path("Snakefile").write_text(OWN_RULES)
    assert {"mine", "my_choose_best"} < snakemake("-n", "mine").jobs
    snakemake("mine")
    assert "lr: 0.3" in Path("mine.txt").read_text()
    assert Path("results/toy/lr=0.3/last/test.json").read_text() in Path("mine.txt").read_text()
    assert Path("hooks").read_text() == "start\nsuccess\n"


def test_debug_mode_passes_through_every_kind_of_rule():
    tasks = {"table": {"run": {"_target_": "searching.table", "variants": "${results:a}"}}}
    make_project(
        halving(8, steps=10**6, sweep={"optimizer.lr": RATES}, search={"trials": 100, "sampler": TPE}, tasks=tasks)
    )
    jobs = snakemake("--config", "debug=true").jobs
    assert {"sample_1", "sample_2", "promote_a", "choose_best", "task_table", "test_last_trial_1"} < jobs
    assert len(json.loads(Path("results/toy-debug/table/table.json").read_text())) == 2


def test_a_winner_that_misses_its_gate_is_not_handed_out():
    stages = [{"name": "a", "steps": 1, "promote": 1, "require": {"loss": "< 0"}}]
    make_project(halving(sweep={"optimizer.lr": [0.01, 0.3]}, stages=stages))
    assert "misses its gate" in snakemake(ok=False).output
    assert not Path("results/toy/best").exists()
