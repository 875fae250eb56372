"""Assigns this machine's GPUs to jobs, across runs and users, without importing torch or starting CUDA."""

import logging
import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

log = logging.getLogger(__name__)

VISIBLE = "CUDA_VISIBLE_DEVICES"
RESOURCE = "local_gpus"
"""The name of the Snakemake resource for these GPUs."""

_CLAIMED = "STAGEWISE_GPUS_CLAIMED"  # set for a job's children, so that a run within a task does not wait for the task
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits")
_IDLE_MEGABYTES = 1000
_POLL_SECONDS = 0.2
_claims = ExitStack()  # held until the process exits


@dataclass(frozen=True)
class Gpu:
    """A GPU that this process may use."""

    name: str  # as CUDA_VISIBLE_DEVICES has it
    uuid: str  # the same in every container and Slurm job; the name, if nvidia-smi does not know it
    is_idle: bool = False


def _on_machine() -> list[Gpu]:
    try:
        lines = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for line in lines if len(row := line.split(", ")) == 3]
    return [Gpu(index, uuid, used.isdigit() and int(used) < _IDLE_MEGABYTES) for index, uuid, used in rows]


def visible() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES names, or else all of them."""
    known = _on_machine()
    if VISIBLE not in os.environ:
        return known
    gpus = []
    for name in map(str.strip, os.environ[VISIBLE].split(",")):
        if not name or name.startswith("-"):  # CUDA reads no further
            break
        match = next((gpu for gpu in known if name == gpu.name or gpu.uuid.startswith(name)), Gpu(name, name))
        gpus.append(Gpu(name, match.uuid, match.is_idle))
    return gpus


def _try_claim(gpu: Gpu, claims: ExitStack) -> bool:
    """Claim a GPU by binding an abstract socket, which needs no world-writable file and ends with its process."""
    with suppress(OSError):
        claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0stagewise-gpu-{gpu.uuid}")
        return True
    return False


def claim(count: int) -> None:
    """Wait for `count` unclaimed GPUs, and make only those visible to this process and its children.

    If the machine has too few, claim nothing: the job reports that when it tries to use them.
    """
    if not count or _CLAIMED in os.environ or len(gpus := visible()) < count:
        return
    if (taken := _take(gpus, count)) is None:
        log.info("Waiting for %d GPU(s), as other jobs are using this machine's GPUs.", count)
    while taken is None:
        time.sleep(_POLL_SECONDS)
        taken = _take(gpus, count)
    os.environ.update({VISIBLE: ",".join(gpu.name for gpu in taken), _CLAIMED: "1"})


def _take(gpus: list[Gpu], count: int) -> list[Gpu] | None:
    """Claim `count` GPUs or none, so that two jobs cannot deadlock. Prefer idle ones."""
    taken = []
    with ExitStack() as claims:
        for gpu in sorted(gpus, key=lambda gpu: not gpu.is_idle):
            if _try_claim(gpu, claims):
                taken.append(gpu)
            if len(taken) == count:
                _claims.enter_context(claims.pop_all())
                return taken
    return None


def has_idle_gpu() -> bool:
    with ExitStack() as claims:
        return any(gpu.is_idle and _try_claim(gpu, claims) for gpu in visible())
