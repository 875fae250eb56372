"""The literal command, beside the real cluster that slurm-sandbox starts."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import search_setups
import stagewise
from editing import LINE, by_hand, edit, metric, status, weight, write_line_project
from emulator import with_emulator
from harness import bits, config, elsewhere, launch, load, result, rows, train, uninterrupted, write
from running import ENVIRONMENT, snakemake, started, wait_for
from sandbox import (
    SLURM,
    TRAIN,
    ask,
    doctor,
    is_training,
    jobs,
    log,
    nothing_starting,
    pending_jobs,
    preempt,
    record,
    set_up,
    stopped,
)
from search_setups import halving, outcomes
from setups import PORTABLE
from stagewise.runtime import slurm
from tower_setups import TOWERS, assert_same

pytestmark = pytest.mark.cluster


def test_the_users_filters_for_squeue_hide_no_job(monkeypatch):
    job = ask("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap", "true")
    with monkeypatch.context() as patches:
        patches.setenv("SQUEUE_PARTITION", "urgent")
        assert job not in ask("squeue", "-h", "-o", "%i").split()
        assert slurm.queue()[job].state == "PENDING"


def test_a_curriculum_runs_on_two_gpus_and_then_two_nodes_and_a_failed_stage_reruns_alone(monkeypatch):
    first = {"name": "a", "steps": 6, "resources": {"gpus": 2, "threads": 2, "mem_mb": 3000, "runtime": "1h"}}
    first["resources"]["gpu_model"] = "a100-80gb"
    second = {"name": "b", "steps": 6, "resources": {"gpus": 1, "nodes": 2, "threads": 1}}
    for name, value in with_emulator(ENVIRONMENT).items():
        monkeypatch.setitem(ENVIRONMENT, name, value)
    on_gpus = config(PORTABLE, trainer={"accelerator": "auto"})
    set_up(config(on_gpus, stages=[first, second]))
    Path("trouble").write_text("on_train_batch_start 9 SIGKILL 1")
    failed = snakemake(*SLURM, "--retries", "0", ok=False)
    assert 'Stage "b" failed: Rank 1 was killed by SIGKILL' in failed.output
    monkeypatch.setitem(ENVIRONMENT, "STAGEWISE_CONVERT_HERE_GB", "0")
    assert snakemake(*SLURM).jobs == {"train_b", "convert_b", "validate_b", "test_b"}

    census = {tuple(line.split()[:2]): line.split()[2:4] for line in Path("census").read_text().splitlines()}
    assert census["6", "0"] == census["6", "1"]
    assert census["6", "0"][1] == "0,1"
    assert sorted([census["12", "0"], census["12", "1"]]) == [["n1", "0"], ["n2", "0"]]
    by_rule = {job["Comment"].removeprefix("rule_"): job for job in jobs().values()}
    assert set(by_rule) == {"train_a", "train_b", "convert_b", "validate_a", "validate_b", "test_b"}
    assert by_rule["train_a"]["ReqTRES"] == "billing=2,cpu=2,gres/gpu=2,mem=3000M,node=1"
    assert (by_rule["train_a"]["Timelimit"], by_rule["train_b"]["NNodes"]) == ("01:00:00", "2")
    assert "gpu" not in by_rule["convert_b"]["ReqTRES"]
    assert "gres/gpu=1" in by_rule["validate_a"]["ReqTRES"]
    with elsewhere("alone"):
        set_up(config(on_gpus, resources={"gpus": 1}))
        snakemake("--until", "train_a")
        alone = Path("results/toy/a").absolute()
    assert load("results/toy/b")["stagewise"]["conditions"]["device"] == "cuda"
    assert bits(load("results/toy/b")["state_dict"]) == bits(load(alone)["state_dict"])
    assert rows("results/toy/b") == rows(alone)[6:]


def test_a_sharded_stage_moves_from_two_nodes_to_one_with_the_bits_of_one_process():
    chosen = config(TOWERS["masked, clipped and averaged"], callbacks=["toys.Saboteur", "toys.Census"])
    sharded = config(chosen, trainer={"strategy": "fsdp"})
    set_up(config(sharded, resources={"nodes": 2}))
    Path("trouble").write_text("on_train_batch_start 3 SIGKILL 1")
    snakemake(*TRAIN, "--retries", "0", ok=False)
    shares = Path(f"results/toy/a/checkpoints/step-{record()['step']:08d}.ckpt")
    assert sorted(path.name for path in shares.glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]
    write(config(sharded, resources={"processes": 2}))
    snakemake(*TRAIN)

    assert [job["NNodes"] for job in jobs().values()] == ["2", "1"]
    assert "Resuming at step" in log()
    assert_same(result("results/toy/a"), uninterrupted(chosen))

    write(config(sharded, resources={"nodes": 2}))
    snakemake(*SLURM, "validate_a")
    assert list(jobs().values())[-1]["NNodes"] == "2"
    loss = json.loads(Path("results/toy/a/validation.json").read_text())["metrics"]["loss"]
    assert loss == pytest.approx(rows("results/toy/a")[-1]["val_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("resources", "submissions"),
    [({"nodes": 2}, 1), ({"slurm_extra": "--no-requeue"}, 3)],
    ids=["requeued", "submitted again"],
)
def test_a_stage_outlasts_its_time_limit_and_a_preemption_with_no_step_lost(resources, submissions):
    chosen = config(
        PORTABLE, checkpoint=None, resources={"runtime": 1, **resources}, stages=[{"name": "a", "steps": 80}]
    )
    set_up(chosen)
    Path("slow").write_text("1")
    with started(*TRAIN, "--retries", "0") as run:
        run.wait_for(lambda: is_training(1) and len(rows("results/toy/a")) > 2)
        preempt()
        preempted_at = record()["step"]
        assert preempted_at == len(rows("results/toy/a")) > 2
        run.wait_for(lambda: record()["attempts"] == 2)
        with nothing_starting():  # the third attempt gets enough time to finish, however busy the machine is
            run.wait_for(lambda: "time limit is near" in log() and pending_jobs())
            ask("scontrol", "update", f"JobId={pending_jobs()[0]}", "TimeLimit=10")
            Path("slow").unlink()
        run.wait()
    assert f"Resuming at step {preempted_at}," in log()
    assert (record()["attempts"], len(jobs())) == (3, submissions)
    found = result("results/toy/a")
    assert found == uninterrupted(chosen, launch)


def test_a_stage_outlasts_a_hold_a_preemption_with_grace_time_and_an_outage_with_no_retry():
    stages = [{"name": "a", "steps": 200}]
    chosen = config(PORTABLE, checkpoint=None, resources={"slurm_partition": "graceful"}, stages=stages)
    set_up(chosen)
    Path("slow").write_text("0.25")
    ask("scontrol", "update", "PartitionName=graceful", "State=DOWN")
    with started(*TRAIN, "--retries", "0", "--slurm-status-attempts", "1") as run:
        run.wait_for(lambda: ask("squeue", "-h", "-o", "%i"))
        first = ask("squeue", "-h", "-o", "%i")
        ask("scontrol", "hold", first)
        ask("scontrol", "update", "PartitionName=graceful", "State=UP")
        run.wait_for(lambda: f"cannot start: JobHeldAdmin. To let it run: scontrol release {first}" in run.output)
        ask("scontrol", "release", first)
        run.wait_for(lambda: is_training(1) and len(rows("results/toy/a")) > 2)
        preempt()
        run.wait_for(lambda: is_training(2))
        with stopped("slurmdbd"):
            with stopped("slurmctld"):
                run.wait_for(lambda: "Slurm does not answer" in run.output)
            Path("slow").unlink()
            run.wait()
    assert record()["attempts"] == 2
    found = result("results/toy/a")
    assert found == uninterrupted(chosen)


def test_a_stage_outlasts_a_failed_node_with_no_retry():
    chosen = config(PORTABLE, resources={"slurm_extra": "--no-requeue"})
    set_up(chosen)
    Path("trouble").write_text("on_train_batch_start 5 wait")
    with started(*TRAIN, "--retries", "0") as run:
        run.wait_for(Path("waiting").exists)
        node = ask("squeue", "-h", "-o", "%N")
        ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        try:
            Path("waiting").unlink()
            Path("slow").write_text("0.5")
            run.wait()
        finally:
            subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"])  # refused if it is back already
    assert re.search(r"Slurm job \d+ .*not requeued.* train_a", run.output)
    assert [job["State"] for job in jobs().values()] == ["NODE_FAIL", "COMPLETED"]
    found = result("results/toy/a")
    assert found == uninterrupted(chosen)


def test_the_doctor_tries_two_nodes_with_one_job_and_names_each_remedy():
    set_up(config(PORTABLE, resources={"nodes": 2, "gpus": 1}, trainer={"accelerator": "auto"}))
    said = doctor()
    assert said.count("ok  ") == 5, said
    assert re.search(r"FAILED  Each process has its GPU.\s+rank 0 on n., rank 1 on n.: .*\s+Remedy: Check res", said)
    assert [(job["NNodes"], job["Timelimit"]) for job in jobs().values()] == [("2", "00:10:00")]
    write(config(PORTABLE, resources={"slurm_extra": "--no-requeue"}))
    assert re.search(r"FAILED  The job can read its time limit, and may be requeued.\s+the job: .*Requeue=0", doctor())
    write(config(PORTABLE, resources={"slurm_partition": "none"}))
    assert re.search(r"FAILED  The job is accepted.*invalid partition", doctor(), re.DOTALL)


def test_a_killed_snakemake_follows_its_old_job_which_an_edit_does_not_reach():
    set_up(PORTABLE)
    Path("trouble").write_text("on_train_batch_start 5 wait")
    with nothing_starting():
        with started(*TRAIN) as first:
            first.wait_for(lambda: list(Path("results/_store/jobs").glob("[!.]*")))
        write("stages: [not valid")
    wait_for(Path("waiting").exists)
    write(PORTABLE)
    with started(*TRAIN) as second:
        second.wait_for(lambda: "Following it" in second.output)
        Path("waiting").unlink()
        second.wait()
    assert (record()["attempts"], len(jobs())) == (1, 1)
    found = result("results/toy/a")
    assert found == uninterrupted(PORTABLE)


def test_a_bug_uses_up_the_retries_and_scancel_is_not_fought():
    set_up(PORTABLE)
    Path("trouble").write_text("on_train_batch_start 2 bug")
    Path("slow").write_text("1")
    with started(*TRAIN) as run:
        run.wait_for(lambda: is_training(2))
        ask("scancel", record()["slurm_job"])
        run.wait(ok=False)
    assert "Error: ValueError: the toy has a bug" in run.output
    assert "was cancelled, so train_a is not submitted again" in run.output
    assert (record()["state"], len(jobs())) == ("interrupted", 2)


def test_a_job_that_makes_no_progress_says_so():
    set_up(config(PORTABLE, resources={"runtime": 10}))
    Path("trouble").write_text("on_train_start 0 wait")
    with started(*TRAIN, "--retries", "0") as run:
        run.wait_for(Path("waiting").exists)
        ask("scontrol", "update", f"JobId={record()['slurm_job']}", "EndTime=now")
        run.wait(ok=False)
    assert "train_a reached its time limit with no progress saved" in run.output
    assert len(jobs()) == 1


def test_two_branches_run_side_by_side_after_a_task_and_before_another():
    tasks = {
        "points": {"run": {"_target_": "chores.write_points", "shift": 1}, "resources": {"threads": 2, "mem_mb": 700}},
        "sizes": {"shell": "wc -c ${result:left}/model.safetensors ${result:right}/model.safetensors > ${out}/sizes"},
    }
    data = {
        "_target_": "chores.StoredPoints",
        "folder": "${result:points}",
        "splits": {"validation": None, "test": None},
    }
    base, left, right = ({"name": name, "steps": 4} for name in ("base", "left", "right"))
    meeting = {"callbacks": ["chores.Meeting"]}
    stages = [base, {**left, **meeting}, {**right, **meeting, "parent": "base", "optimizer": {"lr": 0.1}}]
    set_up(config(tasks=tasks, data=data, stages=stages, resources={"mem_mb": 1500}))
    snakemake(*SLURM)

    assert len(Path("meeting").read_text().splitlines()) == 2
    assert "total" in Path("results/toy/sizes/sizes").read_text()
    (task,) = [job for job in jobs().values() if "task_points" in job["Comment"]]
    assert {"cpu=2", "mem=700M"} <= set(task["ReqTRES"].split(","))
    line = config(
        data={"_target_": "toys.Points", "shift": 1}, stages=[base, {**right, **meeting, "optimizer": {"lr": 0.1}}]
    )

    def train_alone(settings):
        Path("meeting").write_text("another\n")
        return train(settings)

    assert result("results/toy/right") == uninterrupted(line, train_alone)


def test_a_requeued_job_and_those_after_it_run_the_code_that_their_run_began_with():
    chosen = config(LINE, callbacks=["toys.Slow"], stages=[{"name": "a", "steps": 60}])
    set_up(chosen)
    write_line_project()
    Path("slow").write_text("0.5")
    with started(*SLURM, "--retries", "0") as run:
        run.wait_for(lambda: is_training(1) and len(rows("results/toy/a")) > 2)
        edit("line.py", "GAIN = 1.0", "GAIN = 2.0")
        preempt()
        Path("slow").unlink()
        run.wait()
    assert record()["attempts"] == 2
    assert weight() == pytest.approx(by_hand((60, 1)))
    assert metric() == pytest.approx(1.5 * abs(weight() - 2), rel=1e-4)
    assert status()["outdated_because"] == ["GAIN in line.py changed"]


def test_a_branch_starts_once_its_step_is_saved_and_no_job_waits_for_that_in_the_queue():
    stages = [{"name": "a", "steps": 12}, {"name": "b", "parent": "a@4", "steps": 2}]
    set_up(chosen := config(resources={"threads": 1}, stages=stages))
    Path("trouble").write_text("on_train_batch_start 2 wait\non_train_batch_start 9 wait")
    with started(*SLURM, "train_a", "train_b") as run:
        run.wait_for(Path("waiting").exists)
        assert len(ask("squeue", "-h", "-o", "%i").split()) == 1
        Path("waiting").unlink()
        run.wait_for(lambda: record("b").get("state") == "done" and Path("waiting").exists())
        assert record()["state"] == "running"
        Path("waiting").unlink()
        run.wait()
    assert result("results/toy/b") == uninterrupted(chosen)


def test_a_search_promotes_with_one_command_and_queues_no_job_that_waits():
    set_up(halving(1, sweep={"optimizer.lr": [0.01, 1e12, 0.3]}, steps=4))
    run = snakemake(*SLURM)
    assert outcomes() == {"lr=0.3": "best", "lr=0.01": "dropped after a", "lr=1000000000000.0": "diverged"}
    assert stagewise.load("results/toy/best/last").weight.item() == search_setups.by_hand(0.3, 8)[0]
    assert "Retrying" not in run.output
    rules = sorted(job["Comment"].removeprefix("rule_").partition("_lr")[0] for job in jobs().values())
    assert rules == ["test_last", *["train_a"] * 3, "train_last", *["validate_a"] * 2, "validate_last"]
