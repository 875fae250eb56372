"""The commands that start a stage's processes, on this machine or on the nodes of a Slurm job.

The first node listens on the network, and accepts only connections that send the job's key. Every other node relays
its ranks' connections, and adds the key.
"""

import hmac
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from stagewise.errors import StagewiseError
from stagewise.runtime import hash_seeds, slurm
from stagewise.runtime.threads import variables as thread_variables
from stagewise.training.logs import progress_reports
from stagewise.training.parallel.rendezvous import ARRIVAL_SECONDS, LOOPBACK

GRACE_SECONDS = 10
"""How long the other processes get, after one has failed, to report their own errors."""

WORKER = "stagewise.launch.worker"

_PYTHON = (sys.executable, "-P", "-u", "-m")
KEY_VARIABLE = "STAGEWISE_JOB_KEY"

_SECONDS_FOR_KEY = 30
_RETRY_SECONDS = 0.1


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
            [*_PYTHON, "stagewise.launch.worker_main", program, *arguments],
            {**common, "RANK": str(node * count + local), "LOCAL_RANK": str(local)},
        )
        for local in range(count)
    ]


def nodes_of_launch(per_node: int) -> int:
    """In a training process, the number of nodes that were started with it."""
    return int(os.environ["WORLD_SIZE"]) // per_node


def nodes_of_job(job: str, expected: int | None = None) -> list[str]:
    """The names of the job's nodes, with this one first."""
    names = sorted(slurm.nodes(job), key=lambda name: name != os.environ.get("SLURMD_NODENAME"))
    if expected not in (None, len(names)):
        raise StagewiseError(
            f"resources.nodes is {expected}, but Slurm job {job} has {len(names)}. "
            "Check that the profile and --set-resources do not override it."
        )
    return names


def as_first_node() -> dict[str, str]:
    """The variables that lead all nodes to this one, which has reserved the port and so gets rank 0."""
    return {"MASTER_ADDR": socket.gethostname(), KEY_VARIABLE: secrets.token_hex()}


def on_each_node(
    names: Sequence[str],
    arguments: Sequence[str],
    threads: int,
    environment: dict[str, str],
    program: str,
    options: Sequence[str] = (),
) -> Command:
    """The srun command that starts the ranks on each of this job's nodes. `options` are for node_main."""
    step = [
        "srun",
        f"--nodes={len(names)}",
        f"--ntasks={len(names)}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={threads}",
        "--export=ALL",
        "--mpi=none",
        "--kill-on-bad-exit=0",
        f"--wait={2 * GRACE_SECONDS}",
    ]
    on_node = [*_PYTHON, "stagewise.launch.node_main", f"--program={program}", *options, *arguments, str(threads)]
    return Command("srun", [*step, *on_node, *names], environment)


def start_relay(store_port: int, *, is_first_node: bool) -> None:
    """Start relaying connections to rank 0's store, in daemon threads that run until this process exits."""
    key = os.environ.pop(KEY_VARIABLE).encode()
    first_node = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    def admit(connection: socket.socket) -> None:
        connection.settimeout(_SECONDS_FOR_KEY)
        with connection.makefile("rb", buffering=0) as stream:
            has_key = hmac.compare_digest(stream.readline(len(key) + 1), key + b"\n")
        if has_key:
            connection.settimeout(None)
            _forward(connection, (LOOPBACK, store_port), b"")

    if is_first_node:
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        _in_thread(_serve, socket.create_server(("", first_node[1]), family=family, dualstack_ipv6=is_dual), admit)
    else:
        listener = socket.create_server((LOOPBACK, store_port))
        _in_thread(_serve, listener, lambda connection: _forward(connection, first_node, key + b"\n"))


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    def handle_and_close(connection: socket.socket) -> None:
        with suppress(OSError), connection:
            handle(connection)

    while True:
        with suppress(ConnectionError):
            _in_thread(handle_and_close, listener.accept()[0])


def _forward(connection: socket.socket, address: tuple[str, int], greeting: bytes) -> None:
    with _connect_once_listening(address) as onward:
        onward.sendall(greeting)
        _in_thread(_copy, connection, onward)
        _copy(onward, connection)


def _connect_once_listening(address: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + ARRIVAL_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            connection = socket.create_connection(address, ARRIVAL_SECONDS)
            connection.settimeout(None)
            return connection
        time.sleep(_RETRY_SECONDS)
    raise TimeoutError


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
