"""The commands that start a stage's processes, on this machine or on the nodes of a Slurm job."""

import os
import secrets
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stagewise import hash_seeds, slurm
from stagewise.errors import StagewiseError
from stagewise.launch.relay import KEY_VARIABLE
from stagewise.threads import variables as thread_variables
from stagewise.training.logs import progress_reports

GRACE_SECONDS = 10
"""How long the other processes get, after one has failed, to say what they know."""

WORKER = "stagewise.launch.worker_main"

_PYTHON = (sys.executable, "-P", "-u", "-m")


@dataclass(frozen=True)
class Command:
    """One child process to start."""

    label: str
    arguments: Sequence[str]
    environment: dict[str, str]


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a port that no other job can be given, and that this job can still listen on. Nothing listens yet."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        yield reservation.getsockname()[1]


def ranks(
    arguments: Sequence[str],
    count: int,
    threads: int,
    environment: dict[str, str],
    node: int = 0,
    nodes: int = 1,
    program: str = WORKER,
) -> list[Command]:
    """The commands for one node's `count` training processes, which share its `threads`."""
    common = {
        hash_seeds.VARIABLE: hash_seeds.default(),
        **environment,
        **thread_variables(max(1, threads // count)),
        "WORLD_SIZE": str(count * nodes),
        "LOCAL_WORLD_SIZE": str(count),
        "NODE_RANK": str(node),
        progress_reports.VARIABLE: "1",
    }
    return [
        Command(
            f"Rank {node * count + local}" if count * nodes > 1 else "The trainer",
            [*_PYTHON, program, *arguments],
            {**common, "RANK": str(node * count + local), "LOCAL_RANK": str(local)},
        )
        for local in range(count)
    ]


def on_each_node(
    job: str, arguments: Sequence[str], nodes: int, threads: int, environment: dict[str, str], program: str = WORKER
) -> Command:
    """The srun command that starts each node's ranks. This node gets rank 0, as it has reserved the port."""
    names = sorted(slurm.nodes(job), key=lambda name: name != os.environ.get("SLURMD_NODENAME"))
    if len(names) != nodes:
        raise StagewiseError(
            f"resources.nodes is {nodes}, but Slurm job {job} has {len(names)}. "
            "Check that the profile and --set-resources do not override it."
        )
    step = [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={threads}",
        "--export=ALL",
        "--mpi=none",
        "--kill-on-bad-exit=0",
        f"--wait={2 * GRACE_SECONDS}",
    ]
    on_node = [*_PYTHON, "stagewise.launch.node_main", f"--program={program}", *arguments, str(threads), *names]
    return Command(
        "srun",
        [*step, *on_node],
        {**environment, "MASTER_ADDR": socket.gethostname(), KEY_VARIABLE: secrets.token_hex()},
    )
