"""Talks to the cluster that tests/cluster/slurm-sandbox has started, and disturbs it."""

import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from running import make_project, wait_for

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
