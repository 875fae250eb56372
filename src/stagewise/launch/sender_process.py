"""Runs remote/job_sender.py beside a training job, so that transfers share no interpreter with training."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stagewise.plan.stages import Stage


@contextmanager
def sending_checkpoints(plan_file: Path | None, stage: Stage) -> Iterator[None]:
    """Context in which the stage's checkpoints go to the remote, if there is one and this machine reaches it."""
    if not stage.has_remote:
        yield
        return
    command = [sys.executable, "-P", "-m", "stagewise.remote.job_sender", str(plan_file), stage.key]
    process = subprocess.Popen(command, stdin=subprocess.PIPE)
    try:
        yield
    finally:
        process.communicate(b"\n")  # a fork of this process may still hold the pipe open
