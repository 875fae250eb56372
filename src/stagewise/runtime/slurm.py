"""Wrappers for the Slurm commands that Stagewise uses."""

import getpass
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.errors import StagewiseError

# States in which Slurm ended the job through no fault of the job's.
EVICTED = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", *EVICTED)

_WAITING = ("PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
_NORMAL_WAIT_REASONS = ("None", "Priority", "Resources", "BeginTime", "Prolog", "Cleaning")
_HELD_REASONS = ("JobHoldMaxRequeue", "requeued held")  # matched as suffixes
_OPTIONS = ("SQUEUE_", "SACCT_", "SCANCEL_")  # such variables are the user's filters, and would hide jobs
_OF_THIS_JOB = ("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_TIMEOUT_SECONDS = 120


class SlurmError(StagewiseError):
    """A Slurm command that failed or gave no answer."""


@dataclass(frozen=True)
class QueuedJob:
    """A line of squeue."""

    name: str
    state: str
    reason: str = "None"  # why it is waiting
    partition: str = ""

    @property
    def is_held_by_slurm(self) -> bool:
        """Whether Slurm has put the job on hold, after too many requeues or a failed launch."""
        return self.state not in ENDED and self.reason.endswith(_HELD_REASONS)

    @property
    def is_stuck(self) -> bool:
        """Whether the job is waiting for something other than its turn in the queue."""
        return self.state in _WAITING and self.reason not in _NORMAL_WAIT_REASONS


def _run_command(*command: str, without: tuple[str, ...] = _OPTIONS) -> str:
    """`without` has the beginnings of the variables that the command does not get."""
    environment = {
        name: text for name, text in os.environ.items() if name == "SLURM_CONF" or not name.startswith(without)
    }
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def queue() -> dict[str, QueuedJob]:
    """Return the user's jobs by id, including those that ended in the last few minutes."""
    lines = _run_command(
        "squeue", "--noheader", "--all", "--states=all", f"--user={getpass.getuser()}", "--format=%i|%T|%r|%P|%j"
    )
    rows = (line.split("|", 4) for line in lines.splitlines())
    return {row[0]: QueuedJob(row[4], row[1], row[2], row[3]) for row in rows if len(row) == 5}


def was_preempted(job: str) -> bool:
    """Whether the job was preempted. With a grace time it may exit by itself, so its state does not show that."""
    try:
        return bool(re.search(r"\bPreemptTime=\d", _run_command("scontrol", "show", "job", job)))
    except SlurmError:
        return False


def may_be_requeued(job: str) -> bool:
    return bool(re.search(r"\bRequeue=1", _run_command("scontrol", "show", "job", job)))


def recorded_state(job: str) -> str | None:
    """Return the state that Slurm's accounting has for a job that has left the queue."""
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


def cancel(*jobs: str) -> None:
    if jobs:
        _run_command("scancel", *jobs)


def submit(options: Sequence[str], command: Sequence[str]) -> str:
    """Submit a job from within another, and return its id. The command gets that id as its last argument."""
    script = f'exec {shlex.join(command)} "$SLURM_JOB_ID"'
    said = _run_command("sbatch", *options, "--parsable", f"--wrap={script}", without=_OF_THIS_JOB)
    if not (found := re.search(r"^(\d+)(;|$)", said, re.MULTILINE)):
        raise SlurmError(f"sbatch printed no job id: {said}")
    return found[1]


def requeue(job: str) -> None:
    _run_command("scontrol", "requeue", job)
