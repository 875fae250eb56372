"""The server that a run starts for itself."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import config, elsewhere, result
from running import BIN, ENVIRONMENT, make_project, snakemake, started, wait_for
from stagewise.forking.client import ADDRESS

WITNESS = """
import json, os, sys
import lightning, numpy, psutil, threadpoolctl, torch

EDITION = {edition}
leaked = hasattr(torch, "seen_by_witness")
torch.seen_by_witness = True
NEVER_CLOSED = open("witnessed", "a")


class Witness(lightning.Callback):
    def __init__(self):
        blas = {{pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}}
        rank = lightning.pytorch.utilities.rank_zero_only.rank
        seen = [EDITION, leaked, torch.get_num_threads(), sorted(blas), rank, hash("text"), os.environ.get("TMPDIR")]
        is_fork = "stagewise.forking.server" in psutil.Process().cmdline()
        print(json.dumps([is_fork, *seen]), file=NEVER_CLOSED, flush=EDITION == 1)
"""


@pytest.fixture(autouse=True)
def no_shared_server(monkeypatch):
    monkeypatch.delitem(ENVIRONMENT, ADDRESS)


def set_up(edition=1, **sections):
    make_project(config(callbacks=["witness.Witness", "toys.Saboteur"], **sections))
    Path("witness.py").write_text(WITNESS.format(edition=edition))


def witnessed():
    return sorted(json.loads(line) for line in Path("witnessed").read_text().splitlines())


def alive_in(run):
    def belongs(process):
        try:
            return os.getpgid(process.pid) == run.process.pid and process.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.Error):
            return False

    return list(filter(belongs, psutil.process_iter()))


@pytest.mark.slow
def test_a_fork_is_as_a_fresh_process_and_gives_the_same_bits(monkeypatch):
    stages = [
        {"name": "a", "steps": 4, "resources": {"threads": 2}},
        {"name": "b", "steps": 4, "resources": {"processes": 2}},
    ]
    found = {}
    for switch in "01":
        monkeypatch.setitem(ENVIRONMENT, "STAGEWISE_FORK", switch)
        with elsewhere(switch):
            set_up(model={"_target_": "toys.Net", "width": 2048}, loader={"micro_batch_size": 4}, stages=stages)
            snakemake("test_b")
            assert {line[0] for line in witnessed()} == {switch == "1"}
            metrics = json.loads(Path("results/toy/b/test.json").read_text())["metrics"]
            found[switch] = [line[1:] for line in witnessed()], result("results/toy/b"), metrics
    assert found["1"] == found["0"]
    assert {tuple(line[1:5:3]) for line in found["1"][0]} == {(False, 0), (False, 1)}


@pytest.mark.slow
def test_the_ranks_of_an_evaluation_under_fsdp_are_forks():
    set_up(resources={"processes": 2}, trainer={"strategy": "fsdp"}, stages=[{"name": "a", "steps": 2}])
    snakemake("train_a")
    Path("witnessed").unlink()
    snakemake("validate_a")
    assert {(line[0], line[5]) for line in witnessed()} == {(True, 0), (True, 1)}


@pytest.mark.slow
def test_forks_keep_the_runs_code_die_with_their_command_and_leave_no_process_behind():
    set_up(checkpoint={"every_steps": 2})
    Path("trouble").write_text("on_train_batch_start 3 wait\non_train_batch_start 7 wait")
    with started("train_a", "--retries", "1") as run:
        run.wait_for(lambda: Path("waiting").exists() and Path("waiting").read_text())
        fork = psutil.Process(int(Path("waiting").read_text()))
        Path("witness.py").write_text(WITNESS.format(edition=22))
        (command,) = [one for one in alive_in(run) if "stagewise.launch.worker_main" in one.cmdline()]
        command.kill()
        run.wait_for(lambda: Path("waiting").read_text() not in ("", str(fork.pid)))
        assert fork not in alive_in(run)
        run.process.send_signal(signal.SIGTERM)
        run.wait_for(lambda: "Stopping after this step" in run.output)
        Path("waiting").unlink()
        run.wait(ok=False)
        wait_for(lambda: not alive_in(run))
    assert "The trainer was killed by SIGKILL" in run.output
    assert "Stopped at step 8, and saved" in run.output
    assert [line[:3] for line in witnessed()] == [[True, 1, False], [True, 1, False]]


@pytest.mark.slow
def test_a_job_with_another_environment_starts_afresh():
    set_up()
    with Path("Snakefile").open("a") as file:
        file.write('\nshell.prefix("export ATEN_CPU_CAPABILITY=default; ")\n')
    snakemake("train_a")
    assert [line[0] for line in witnessed()] == [False]


@pytest.mark.slow
@pytest.mark.parametrize(("apart", "is_fork"), [({"process_group": 0}, True), ({"start_new_session": True}, False)])
def test_with_the_server_of_another_run_a_job_is_in_the_process_group_of_its_own(apart, is_fork):
    set_up()
    with Path("witness.py").open("a") as file:
        file.write('\nprint(os.getpgrp(), file=open("group", "w"), flush=True)\n')
    environment = {**ENVIRONMENT, ADDRESS: os.environ[ADDRESS]}
    with subprocess.Popen([BIN / "snakemake", "--cores", "1", "train_a"], env=environment, **apart) as run:
        assert run.wait() == 0
    assert int(Path("group").read_text()) == run.pid
    assert [line[0] for line in witnessed()] == [is_fork]
