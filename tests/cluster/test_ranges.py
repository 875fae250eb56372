"""Stages with a range of nodes or of time, beside the real cluster that slurm-sandbox starts."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import command, config, result, uninterrupted
from running import started, wait_for
from sandbox import (
    SLURM,
    TRAIN,
    ask,
    doctor,
    is_training,
    jobs,
    kill_processes_on,
    log,
    nothing_starting,
    pending_jobs,
    record,
    set_up,
)
from setups import PORTABLE
from stagewise.report.page import write_report
from stagewise.store.folders import Store
from stagewise.workflow.planning import read_plan

pytestmark = pytest.mark.cluster

RANGE = config(
    PORTABLE,
    checkpoint={"every_steps": 100},
    resources={"nodes": {"min": 1, "max": 2}},
    callbacks=["toys.Saboteur", "toys.Slow"],
    stages=[{"name": "a", "steps": 300}],
)
SLOWLY = "0.25"  # so that the steps which are left pay for a pause


def occupy(node, partition="urgent"):
    """Another user's job. In this partition, it preempts ours."""
    options = ["--parsable", f"--partition={partition}", f"--nodelist={node}", "--exclusive", "--output=/dev/null"]
    return ask("sbatch", *options, "--chdir=/", "--wrap", "sleep 900")


def attempts(stage="a"):
    found = [json.loads(file.read_text()) for file in sorted(Path(f"results/toy/{stage}/attempts").glob("0*.json"))]
    return [attempt for attempt in found if attempt["speed"]]


def sizes(stage="a"):
    return [attempt["nodes"] for attempt in attempts(stage)]


def queue_empties():
    wait_for(lambda: not ask("squeue", "-h", "-o", "%i"))


def test_a_stage_goes_from_one_node_to_two_and_back_without_snakemake_and_with_the_bits_of_one_process():
    set_up(
        chosen := config(
            RANGE, trainer={"strategy": "fsdp"}, resources={**RANGE["resources"], "slurm_partition": "graceful"}
        )
    )
    Path("slow").write_text(SLOWLY)
    other = occupy("n2")
    with started(*TRAIN, "--retries", "0") as run:
        run.wait_for(lambda: sizes() == [1])
    first = record()["slurm_job"]
    ask("scancel", other)
    wait_for(lambda: sizes() == [1, 2])
    assert ask("squeue", "-h", "-j", first, "-o", "%T") == "RUNNING"  # growing has kept its place
    other = occupy("n1")  # which is that of the first job, and has rank 0
    wait_for(lambda: sizes() == [1, 2, 1])
    with started(*TRAIN, "--retries", "0") as run:
        run.wait_for(lambda: "Following it" in run.output)
        Path("slow").unlink()
        run.wait()
    ask("scancel", other)
    queue_empties()

    _, grown, shrunk = attempts()
    assert shrunk["first_step"] >= grown["step"] - 2  # no step is lost but the two that check the resume
    assert "2 change(s) of its nodes" in command("status")
    write_report(Store(), read_plan(Store()))
    assert Path("results/toy/report.html").read_text().count("<meter") == 3
    assert result("results/toy/a") == uninterrupted(config(chosen, resources=None))


def test_a_dead_node_and_the_loss_of_all_nodes_use_up_no_retry():
    set_up(chosen := config(RANGE, trainer={"strategy": "zero"}, checkpoint={"every_steps": 4}))
    Path("slow").write_text(SLOWLY)
    with started(*TRAIN, "--retries", "0") as run:
        run.wait_for(lambda: sizes() == [2])
        for state in ("DRAIN", "DOWN"):  # a node that is only down would come back by itself
            ask("scontrol", "update", "NodeName=n2", f"State={state}", "Reason=test")
        kill_processes_on("n2")
        try:
            run.wait_for(lambda: sizes() == [2, 1])
            ask("srun", "--partition=urgent", "--nodelist=n1", "--exclusive", "true")
            Path("slow").unlink()
            run.wait()
        finally:
            subprocess.run(["scontrol", "update", "NodeName=n2", "State=RESUME"])
    assert run.output.count("train_a is Slurm job") == 1  # the standby job has gone on by itself
    queue_empties()
    assert result("results/toy/a") == uninterrupted(config(chosen, resources=None))


def test_a_bug_uses_up_a_retry_and_cancelling_one_job_stops_them_all():
    set_up(RANGE)
    Path("slow").write_text(SLOWLY)
    Path("trouble").write_text("on_train_batch_start 2 bug 1")
    with started(*TRAIN, "--retries", "3") as run:
        run.wait_for(lambda: len(attempts()) and attempts()[-1]["step"] > 4)
        ask("scancel", ask("squeue", "-h", "-t", "RUNNING", "-o", "%i", "--sort=-i").split()[0])
        run.wait(ok=False)
    queue_empties()
    assert "ValueError: the toy has a bug" in run.output
    assert "was cancelled, so train_a is not submitted again" in run.output
    assert (record()["state"], record()["attempts"]) == ("interrupted", 2)
    assert record()["step"] > 4


def test_a_stage_that_has_all_nodes_gives_one_to_a_stage_that_has_none():
    whole_nodes = {**RANGE["resources"], "slurm_extra": "--exclusive"}
    stages = [{"name": "a", "steps": 600}, {"name": "b", "parent": "a@30", "steps": 2}]
    set_up(config(RANGE, resources=whole_nodes, stages=stages))
    Path("slow").write_text(SLOWLY)
    with started(*SLURM, "train_a", "train_b", "--retries", "0") as run:
        run.wait_for(lambda: record("b").get("state") == "done")
        assert record()["state"] == "running"
        Path("slow").unlink()
        run.wait()
    assert "Shrinking to 1 node(s), as another stage waits" in log()
    queue_empties()


def test_a_range_of_time_starts_in_a_gap_and_asks_for_all_its_time_again():
    set_up(config(RANGE, resources={"runtime": {"min": 1, "max": "4h"}}))
    Path("slow").write_text(SLOWLY)
    reservation = ["ReservationName=soon", "Nodes=ALL", "StartTime=now+115", "Duration=600", "Users=nobody"]
    with ExitStack() as stack:
        with nothing_starting():  # so that a slow submission does not use up the gap
            run = stack.enter_context(started(*TRAIN, "--retries", "0"))
            run.wait_for(pending_jobs)
            ask("scontrol", "create", *reservation)
        try:
            run.wait_for(lambda: is_training(1))
        finally:  # well before the next job starts, which would otherwise get the rest of the gap
            ask("scontrol", "delete", reservation[0])
        run.wait_for(lambda: "time limit is near" in log())
        Path("slow").unlink()
        run.wait()
    assert [job["Timelimit"] for job in jobs().values()][:2] == ["00:01:00", "04:00:00"]
    assert (record()["attempts"], run.output.count("train_a is Slurm job")) == (2, 1)


def test_the_doctor_tries_a_change_of_size():
    set_up(RANGE)
    said = doctor()
    assert "FAILED" not in said
    assert "ok      The processes can start again on the nodes of several jobs." in said
    queue_empties()
    assert sum(job["State"] == "COMPLETED" for job in jobs().values()) == 2
