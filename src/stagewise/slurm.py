"""Slurm's commands, as far as Stagewise asks them anything."""

import getpass
import re
import subprocess
from dataclasses import dataclass

from stagewise.errors import StagewiseError

# Slurm has taken the job away; it is not the job's fault.
EVICTED = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", *EVICTED)

_TIMEOUT_SECONDS = 120


class SlurmError(StagewiseError):
    """A Slurm command that failed or gave no answer."""


@dataclass(frozen=True)
class QueuedJob:
    """A line of squeue."""

    name: str
    state: str


def _run_command(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def queue() -> dict[str, QueuedJob]:
    """The user's jobs by id, with those that have ended in the last few minutes."""
    lines = _run_command(
        "squeue", "--noheader", "--all", "--states=all", f"--user={getpass.getuser()}", "--format=%i %T %j"
    )
    rows = (line.split(" ", 2) for line in lines.splitlines())
    return {row[0]: QueuedJob(row[2], row[1]) for row in rows if len(row) == 3}


def recorded_state(job: str) -> str | None:
    """What the accounting knows of a job that has left the queue."""
    try:
        words = _run_command(
            "sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={job}", "--format=State"
        ).split()
    except SlurmError:
        return None
    return words[0] if words else None


def _field(job: str, code: str) -> str:
    return _run_command("squeue", "--noheader", f"--jobs={job}", f"--format={code}")


def seconds_left(job: str) -> int | None:
    return read_duration(_field(job, "%L"))


def read_duration(text: str) -> int | None:
    """Slurm's [days-][hours:]minutes:seconds, in seconds. None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if match is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def nodes(job: str) -> list[str]:
    return _run_command("scontrol", "show", "hostnames", _field(job, "%N")).split()


def requeue(job: str) -> None:
    _run_command("scontrol", "requeue", job)
