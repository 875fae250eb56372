"""Talks to the cluster that tests/cluster/slurm-sandbox has started, and disturbs it."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from running import BIN, ENVIRONMENT, make_project, wait_for

SLURM = ("--profile", "slurm")


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def set_up(settings):
    make_project(settings)
    profile = Path("slurm/config.yaml")
    text = profile.read_text().replace("# slurm_partition: gpu", "slurm_partition: main")
    profile.write_text(text.replace("status-checks: 10", "status-checks: 1") + "seconds-between-status-checks: 1\n")


def preempt():
    ask("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")


@contextmanager
def nothing_starting():
    """Jobs that are running go on, and the others wait in the queue."""
    ask("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        yield
    finally:
        ask("scontrol", "update", "PartitionName=main", "State=UP")


def pending_jobs():
    return ask("squeue", "-h", "-t", "PENDING", "-o", "%i").split()


@contextmanager
def stopped(daemon):
    """One of the sandbox's own daemons. Afterwards, it is started again with its state."""
    os.kill(int(Path(os.environ["SLURM_SANDBOX_DIR"], f"{daemon}.pid").read_text()), signal.SIGTERM)
    question = ["sacct", "-n"] if daemon == "slurmdbd" else ["scontrol", "ping"]
    wait_for(lambda: not _answers(question))
    try:
        yield
    finally:
        subprocess.run([daemon], check=True)
        wait_for(lambda: _answers(question))


def _answers(question):
    done = subprocess.run(question, capture_output=True, text=True)
    return done.returncode == 0 and "DOWN" not in done.stdout


TRAIN = (*SLURM, "--until", "train_a")


def accounted_jobs():
    fields = ["JobID", "Comment", "WorkDir", "State", "NNodes", "ReqTRES", "Timelimit", "Partition"]
    lines = ask("sacct", "-nXP", "--format", ",".join(fields)).splitlines()
    found = [dict(zip(fields, line.split("|"), strict=True)) for line in lines]
    return {job["JobID"]: job for job in found if job["WorkDir"] == str(Path.cwd()) and job["Partition"] != "urgent"}


def jobs():
    """This test's Slurm jobs by id, once the accounting has heard of their ends."""
    wait_for(lambda: all(job["State"] != "RUNNING" for job in accounted_jobs().values()))
    return accounted_jobs()


def record(stage="a"):
    file = Path(f"results/toy/{stage}/stage.json")
    return json.loads(file.read_text()) if file.exists() else {}


def log(stage="a"):
    file = Path(f"results/toy/{stage}/train.log")
    return file.read_text() if file.exists() else ""


def is_training(attempt):
    return record().get("attempts") == attempt and log().count(", to step ") >= attempt


def doctor():
    done = subprocess.run([BIN / "stagewise", "doctor", *SLURM], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == ("FAILED" in done.stdout), done.stdout + done.stderr
    return done.stdout


def kill_processes_on(node):
    """As if the node had lost power. The sandbox shows no process from outside it."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("SLURMD_NODENAME") == node and process.cwd() == os.fspath(Path.cwd()):
                process.kill()
