"""Slurm's commands, as far as Stagewise asks them anything."""

import getpass
import re
import subprocess
from dataclasses import dataclass

from stagewise.errors import StagewiseError

# Slurm has taken the job away; it is not the job's fault.
EVICTED = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", *EVICTED)

_PATIENCE_SECONDS = 120


class SlurmError(StagewiseError):
    pass


@dataclass(frozen=True)
class Queued:
    name: str
    state: str


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def queue() -> dict[str, Queued]:
    """The user's jobs by id, with those that have ended in the last few minutes."""
    lines = _ask("squeue", "--noheader", "--all", "--states=all", f"--user={getpass.getuser()}", "--format=%i %T %j")
    rows = (line.split(" ", 2) for line in lines.splitlines())
    return {row[0]: Queued(row[2], row[1]) for row in rows if len(row) == 3}


def recorded_state(job: str) -> str | None:
    """What the accounting knows of a job that has left the queue."""
    try:
        words = _ask("sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={job}", "--format=State").split()
    except SlurmError:
        return None
    return words[0] if words else None


def _field(job: str, code: str) -> str:
    return _ask("squeue", "--noheader", f"--jobs={job}", f"--format={code}")


def seconds_left(job: str) -> int | None:
    return read_duration(_field(job, "%L"))


def read_duration(text: str) -> int | None:
    """None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if match is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def nodes(job: str) -> list[str]:
    return _ask("scontrol", "show", "hostnames", _field(job, "%N")).split()


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)
