"""The job's side: asks the server for a fork and forwards signals. Every job imports this, so keep it light."""

import json
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import NoReturn

ADDRESS = "STAGEWISE_FORK_SERVER"
"""The variable that holds the name of the server's socket."""
MAX_FILES = 64

_NUMBER = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def socket_address(name: str) -> str:
    """Return an address in Linux's abstract namespace, so that a kill leaves no file behind."""
    return f"\0{name}"


def is_same_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def send_number(connection: socket.socket, number: int) -> None:
    connection.sendall(_NUMBER.pack(number))


def receive_number(connection: socket.socket) -> int | None:
    """Return the next number, or None if the connection has closed."""
    try:
        data = connection.recv(_NUMBER.size, socket.MSG_WAITALL)
    except ConnectionError:
        return None
    return int(_NUMBER.unpack(data)[0]) if len(data) == _NUMBER.size else None


def run_in_fork(function: str) -> None:
    """Have a fork call "module:function", and exit with the fork's status. Return only if there is no fork."""
    if ADDRESS not in os.environ:
        return
    files = _inherited_files()
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(socket_address(os.environ[ADDRESS]))
            fork = _ask(connection, function, files) if is_same_user(connection) else None
        except OSError:  # the run has ended, or this is a different machine
            return
        if fork is not None:
            _proxy_for(fork, connection)


def _inherited_files() -> list[int]:
    """Return the inheritable file descriptors: the standard streams, and any locks from a launcher."""
    files = []
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208 (pathlib is slow to import)
        with suppress(OSError):  # the listing's own descriptor is closed by now
            if os.get_inheritable(int(name)):
                files.append(int(name))
    return sorted(files)


def _ask(connection: socket.socket, function: str, files: list[int]) -> int | None:
    """Request a fork, and return its process id once the server has imported the libraries; None if refused."""
    if files[:3] != [0, 1, 2] or len(files) > MAX_FILES:
        return None
    request = {
        "function": function,
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "executable": sys.executable,
        "session": os.getsid(0),
        "group": os.getpgrp(),
        "folder": os.getcwd(),  # noqa: PTH109
        "environment": dict(os.environ),
    }
    data = json.dumps(request).encode()
    socket.send_fds(connection, [b"\0"], files)
    send_number(connection, len(data))
    connection.sendall(data)
    return receive_number(connection)


def _proxy_for(fork: int, connection: socket.socket) -> NoReturn:
    def pass_on(number: int, frame: object = None) -> None:
        with suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in _FORWARDED:
        signal.signal(number, pass_on)
    status = receive_number(connection)
    if status is None:  # the fork's supervisor was killed
        pass_on(signal.SIGKILL)
        status = -signal.SIGKILL
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
