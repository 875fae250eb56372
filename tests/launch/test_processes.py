"""Stages on several real processes."""

import os
import subprocess
from functools import partial
from pathlib import Path

import pytest

from harness import (
    OWN,
    STORE,
    bits,
    command,
    config,
    elsewhere,
    launch,
    load,
    plan,
    result,
    rows,
    run_training_job,
    stop_at,
    train,
    train_on,
    uninterrupted,
)
from running import ENVIRONMENT
from setups import PORTABLE, setup
from stagewise import StagewiseError
from stagewise.jobs.output_links import link_results
from stagewise.launch import commands
from stagewise.store.plans import save_plan

TWO = {"processes": 2}


def assert_like_one_process(folder, settings):
    with elsewhere("alone"):
        alone = train(config(settings, resources=None)).path.absolute()
    assert bits(load(folder.path)["state_dict"]) == bits(load(alone)["state_dict"])
    assert rows(folder.path) == rows(alone)


@pytest.mark.slow
def test_the_process_count_may_change_at_a_restart():
    stop_at(PORTABLE, 3)
    Path("trouble").write_text("on_train_batch_start 6 SIGTERM 1")
    folder = launch(config(PORTABLE, resources=TWO))
    assert (folder.record().state, folder.record().step) == ("interrupted", 8)
    assert_like_one_process(train(PORTABLE), PORTABLE)


@pytest.mark.slow
def test_quick_steps_vote_seldom_and_all_ranks_still_stop_together():
    chosen, on_two = config(PORTABLE, stages=[{"name": "a", "steps": 60}], checkpoint=None), partial(train_on, 2)
    Path("trouble").write_text("on_train_batch_start 30 SIGTERM 1")
    record = on_two(chosen).record()
    assert record.state == "interrupted"
    assert 32 <= record.step <= 40
    found = result(on_two(chosen).path)
    assert found == uninterrupted(chosen)


@pytest.mark.slow
def test_sharded_state_resumes_on_any_process_count_and_hands_over():
    chosen = config(
        PORTABLE,
        trainer={"strategy": "zero"},
        stages=[{"name": "a", "steps": 9}, {"name": "b", "steps": 3, "optimizer": {"lr": 0.02}, "frozen": ["head.*"]}],
    )
    stop_at({**chosen, "stages": chosen["stages"][:1]}, 3)
    folder = train_on(2, chosen)
    shares = [int(line.split()[-1]) for line in Path("census").read_text().splitlines() if line.startswith("9 ")]
    assert (len(shares), sum(shares)) == (2, 4)
    assert_like_one_process(folder, chosen)
    longer = config(chosen, stages=[*chosen["stages"], {"name": "c", "steps": 3}])
    assert_like_one_process(train(longer), longer)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [{"gradient_sum": "fastest"}, {"strategy": "zero"}])
def test_a_rank_that_dies_is_named_and_changes_no_bit(trainer):
    chosen = setup("own plateau", resources=TWO, loader={"micro_batch_size": 2}, trainer=trainer)
    Path("trouble").write_text("on_train_batch_end 7 SIGKILL 1")
    assert launch(chosen).record().error.startswith("Rank 1 was killed by SIGKILL")
    found = result(train_on(2, chosen).path)
    assert {row["val_samples"] for row in found["rows"] if "val_samples" in row} == {11}
    assert found == uninterrupted(chosen, partial(train_on, 2))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_monitors_ema_mixup_and_two_optimizers_give_the_same_on_two_processes(strategy):
    chosen = setup(
        "experiment", model=PORTABLE["model"], loader={"micro_batch_size": 2}, trainer={"strategy": strategy}
    )
    chosen["monitors"].update(patience=1, min_delta=9)
    folder = train_on(2, chosen)
    assert folder.record().step == 5
    assert_like_one_process(folder, chosen)


@pytest.mark.slow
def test_a_bug_in_one_rank_is_the_cause_that_is_given():
    Path("trouble").write_text("on_train_batch_start 2 bug 1")
    assert launch(config(OWN, resources=TWO)).record().error == "ValueError: the toy has a bug"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "message"), [(2, "Rank 1 of 2 did not arrive within 1 seconds"), (3, "3 process(es) were started, not 2")]
)
def test_other_processes_than_those_asked_for_end_the_job(count, message):
    arguments = [str(save_plan(STORE, plan(config(resources=TWO)))), "a"]
    waiting, _held_open = os.pipe()
    with commands.reserved_port() as port:
        settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "STAGEWISE_ARRIVAL_SECONDS": "1"}
        first = commands.ranks(arguments, count, 1, settings)[0]
        environment = {**ENVIRONMENT, **first.environment}
        done = subprocess.run(first.arguments, env=environment, stdin=waiting, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr


def test_running_out_of_memory_suggests_a_micro_batch_size():
    Path("trouble").write_text("on_train_batch_start 2 out-of-memory")
    with pytest.raises(StagewiseError, match="allocate 2.00 GiB. Set loader.micro_batch_size to 5; it is 10"):
        train(config(loader={"batch_size": 20, "micro_batch_size": 10}))


def test_a_job_that_fails_before_its_processes_start_is_failed_with_its_cause(monkeypatch):
    monkeypatch.setattr("stagewise.runtime.slurm.seconds_left", lambda job: None)
    monkeypatch.setattr("stagewise.runtime.slurm.nodes", lambda job: ["only"])
    made = plan(config(resources={"nodes": 2}))
    link_results(STORE, made)
    with pytest.raises(StagewiseError):
        run_training_job(made, made.stages[0], slurm_job="7")
    assert "a failed: resources.nodes is 2, but Slurm job 7 has 1" in command("status")
    assert "Slurm job 7 has 1" in Path("results/toy/a/train.log").read_text()
