"""Connects the ranks of several nodes to rank 0's store, which listens on loopback only and asks for no password.

The first node listens on the network, and lets in only those who send the job's key. Each other node sends it for its
own ranks.
"""

import hmac
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stagewise.training.parallel.meeting import ARRIVAL_SECONDS, LOOPBACK

KEY_VARIABLE = "STAGEWISE_JOB_KEY"

_SECONDS_FOR_KEY = 30
_RETRY_SECONDS = 0.1


def start_relay(store_port: int, *, is_first_node: bool) -> None:
    """Runs for the rest of this process's life."""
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
