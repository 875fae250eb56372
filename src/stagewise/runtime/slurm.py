"""Slurm's commands, as far as Stagewise asks them anything."""

import getpass
import os
import re
import subprocess
from dataclasses import dataclass

from stagewise.errors import StagewiseError

# Slurm has taken the job away; it is not the job's fault.
EVICTED = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", *EVICTED)

_WAITING = ("PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
_ITS_TURN = ("None", "Priority", "Resources", "BeginTime", "Prolog", "Cleaning")
_GIVEN_UP = ("JobHoldMaxRequeue", "requeued held")  # the ends of reasons
_OPTIONS = ("SQUEUE_", "SACCT_", "SCANCEL_")  # such variables are the user's filters, and would hide jobs
_TIMEOUT_SECONDS = 120


class SlurmError(StagewiseError):
    """A Slurm command that failed or gave no answer."""


@dataclass(frozen=True)
class QueuedJob:
    """A line of squeue."""

    name: str
    state: str
    reason: str = "None"  # for which it waits

    @property
    def is_held_by_slurm(self) -> bool:
        """Whether Slurm has given up on it, after too many requeues or a launch that failed."""
        return self.state not in ENDED and self.reason.endswith(_GIVEN_UP)

    @property
    def is_stuck(self) -> bool:
        """Whether it waits for something else than its turn."""
        return self.state in _WAITING and self.reason not in _ITS_TURN


def _run_command(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OPTIONS)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def queue() -> dict[str, QueuedJob]:
    """The user's jobs by id, with those that have ended in the last few minutes."""
    lines = _run_command(
        "squeue", "--noheader", "--all", "--states=all", f"--user={getpass.getuser()}", "--format=%i|%T|%r|%j"
    )
    rows = (line.split("|", 3) for line in lines.splitlines())
    return {row[0]: QueuedJob(row[3], row[1], row[2]) for row in rows if len(row) == 4}


def was_preempted(job: str) -> bool:
    """With a grace time, such a job ends by itself, and its state does not tell."""
    try:
        return bool(re.search(r"\bPreemptTime=\d", _run_command("scontrol", "show", "job", job)))
    except SlurmError:
        return False


def may_be_requeued(job: str) -> bool:
    return bool(re.search(r"\bRequeue=1", _run_command("scontrol", "show", "job", job)))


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


def cancel(job: str) -> None:
    _run_command("scancel", job)


def requeue(job: str) -> None:
    _run_command("scontrol", "requeue", job)
