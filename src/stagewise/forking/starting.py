"""The run's side: starts the server, and tells the jobs where it is."""

import atexit
import os
import socket
import subprocess
import sys
import uuid
from collections.abc import Sequence

from stagewise.forking import client
from stagewise.runtime import hash_seeds, threads

SWITCH = "STAGEWISE_FORK"
"""Set this variable to 0 to start every job as a fresh process."""

_LIBRARIES = (
    "stagewise.jobs.command_line",
    "stagewise.jobs.check",
    "stagewise.launch.training_job",
    "stagewise.launch.worker",
    "stagewise.training.runner",
    "stagewise.evaluation.measuring",
    "stagewise.evaluation.stage_exports",
    "stagewise.report.page",
    "tabulate",  # which the compiler imports as each process exits
    "threadpoolctl",
    "torch.utils.serialization.config",
    "torch._dynamo",  # which each optimizer imports
)


def start_server(unread: Sequence[str] = (), libraries: Sequence[str] = ()) -> None:
    """Start the server without waiting for it, unless one is running. It exits with this process.

    `unread` names extra variables that no library reads at import, and `libraries` extra modules to import.
    """
    if sys.platform != "linux" or os.environ.get(SWITCH) == "0" or client.ADDRESS in os.environ:
        return
    name = f"stagewise-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(client.socket_address(name))
        listener.listen(socket.SOMAXCONN)
        arguments = [str(listener.fileno()), ",".join(unread), *_LIBRARIES, *libraries]
        server = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "stagewise.forking.server", *arguments],
            env={**os.environ, **threads.variables(1), hash_seeds.VARIABLE: hash_seeds.default()},
            stdin=subprocess.PIPE,  # closes when this process dies, which tells the server
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a fresh job hits the same error, and shows it
            pass_fds=[listener.fileno()],
        )
    atexit.register(_end, server, os.getpid())
    os.environ[client.ADDRESS] = name


def _end(server: subprocess.Popen[bytes], parent: int) -> None:
    """Kill the server. Jobs that are still running do not need it."""
    if os.getpid() == parent:
        server.kill()
        server.communicate()
