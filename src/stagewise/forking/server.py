"""The server: python -m stagewise.forking.server SOCKET UNREAD_VARIABLES MODULE...

For each command it forks a supervisor, which forks the job, reports its exit status, and kills it if the command dies.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from stagewise.forking import client
from stagewise.forking.warming import warm_up
from stagewise.provenance.watching import is_installed
from stagewise.runtime import hash_seeds, local_gpus, threads
from stagewise.runtime.imports import importing_libraries

# Variables that Snakemake, its shell and the launcher set per job. If any other variable differs, no fork is made.
_SET_FOR_EACH_JOB = {
    *threads.variables(1),
    *("GOTO_NUM_THREADS", "NUMEXPR_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("TMPDIR", "TMP", "TEMP", "TEMPDIR", "PWD", "OLDPWD", "SHLVL", "_"),
    *("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    hash_seeds.VARIABLE,
    local_gpus.VISIBLE,  # which CUDA reads when a job starts it
}
_OWN_PREFIX = "STAGEWISE_"
_READ_AT_IMPORT = ("STAGEWISE_ARRIVAL_SECONDS", "STAGEWISE_SILENCE_SECONDS")


class Server:
    """Imports the libraries. It runs none of the user's code, and no computation that would start threads."""

    def __init__(self, unread: Collection[str], libraries: Collection[str]) -> None:
        self.unread = {*_SET_FOR_EACH_JOB, *unread}
        self.environment = dict(os.environ)
        with importing_libraries():
            for name in libraries:
                importlib.import_module(name)
            warm_up()
        self.set_by_libraries = {name: text for name, text in os.environ.items() if text != self.environment.get(name)}

    def _read_at_import(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value
            for name, value in environment.items()
            if name not in self.unread and (name in _READ_AT_IMPORT or not name.startswith(_OWN_PREFIX))
        }

    def can_serve(self, request: Mapping[str, Any]) -> bool:
        """Whether a fork would be equivalent to a fresh process after its imports."""
        from stagewise.runtime import devices

        asked, seed = request["environment"], self.environment[hash_seeds.VARIABLE]
        # Commands that a fork starts inherit the variables that the libraries set.
        found, expected = ({**one, **self.set_by_libraries} for one in (asked, self.environment))
        return (
            request["executable"] == sys.executable
            and request["session"] == os.getsid(0)  # or the fork could not join the command's process group
            and asked.get(hash_seeds.VARIABLE, seed) == seed
            and self._read_at_import(found) == self._read_at_import(expected)
            and not devices.is_bad_fork()
        )

    def serve(self, listener: socket.socket) -> str:
        """Accept requests. Return only in a job's fork, with the name of the function to call."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            with connection:
                if client.is_same_user(connection) and os.fork() == 0:
                    listener.close()
                    return self._fork_job(connection)
        os._exit(0)

    def _fork_job(self, connection: socket.socket) -> str:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _, files, _, _ = socket.recv_fds(connection, 1, client.MAX_FILES)
        request = json.loads(connection.recv(client.receive_number(connection) or 0, socket.MSG_WAITALL))
        if not self.can_serve(request):
            os._exit(0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if job := os.fork():
            for file in files:
                os.close(file)
            _supervise(job, connection)
        self._become(request, files)
        return str(request["function"])

    def _become(self, request: Mapping[str, Any], files: list[int]) -> None:
        """Adopt the command's streams, process group, working directory, environment and arguments."""
        import numpy as np

        from stagewise.patches import of_lightning

        for standard, file in enumerate(files[:3]):
            os.dup2(file, standard)
            os.close(file)
        if request["group"] != os.getpgrp():
            os.setpgid(0, request["group"])
        os.chdir(request["folder"])
        os.environ.clear()
        os.environ.update({**self.set_by_libraries, **request["environment"]})
        sys.argv, sys.orig_argv = request["argv"], request["orig_argv"]
        importlib.invalidate_caches()
        tempfile.tempdir = None
        np.random.seed()
        of_lightning.set_rank(int(os.environ.get("RANK", 0)))
        threads.resize_pools()


def _supervise(job: int, connection: socket.socket) -> NoReturn:
    def kill_when_command_dies() -> None:
        client.receive_number(connection)
        os.kill(job, signal.SIGKILL)

    _ignore_stop_signals()
    with suppress(OSError):
        client.send_number(connection, job)
    threading.Thread(target=kill_when_command_dies, daemon=True).start()
    ended = os.waitid(os.P_PID, job, os.WEXITED | os.WNOWAIT)  # WNOWAIT keeps its id from being reused
    assert ended is not None
    with suppress(OSError):
        client.send_number(connection, ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)
    os._exit(0)


def _ignore_stop_signals() -> None:
    """Ignore SIGINT and SIGTERM, which a terminal sends to all of the run's processes."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def main(descriptor: str, unread: str, *libraries: str) -> NoReturn:
    _ignore_stop_signals()
    listener = socket.socket(fileno=int(descriptor))
    server = Server(unread.split(","), libraries)
    imported = frozenset(sys.modules)
    call_and_exit(pkgutil.resolve_name(server.serve(listener)), imported)


def call_and_exit(function: Callable[[], int | None], libraries: Container[str]) -> NoReturn:
    """Call the function, clean up and exit. `libraries` names the modules that the server imported."""
    try:
        status = function() or 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        _finalize(libraries)
    finally:
        os._exit(status)


def _finalize(libraries: Container[str]) -> None:
    """Wait for threads, call the exit handlers, and release the user's objects, which closes their files."""
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    atexit._run_exitfuncs()  # noqa: SLF001
    gc.collect()
    later = [sys.modules[name] for name in list(sys.modules) if name not in libraries]
    for variables in reversed([getattr(module, "__dict__", {}) for module in later]):
        if _is_of_users_module(variables):
            for key in reversed([key for key in variables if not key.startswith("__")]):
                variables[key] = None
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _is_of_users_module(variables: Mapping[str, object]) -> bool:
    file, name = variables.get("__file__"), str(variables.get("__name__"))
    return isinstance(file, str) and not is_installed(file) and not name.startswith(("stagewise", "torch", "__main__"))


if __name__ == "__main__":
    main(*sys.argv[1:])
