"""What a command and the server say to each other. Every job imports this first, so it must be quick to import."""

import os
import socket
import struct

ADDRESS = "STAGEWISE_FORK_SERVER"
"""The variable that holds the name of the server's socket."""
MAX_FILES = 64

_NUMBER = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")


def socket_address(name: str) -> str:
    """In Linux's abstract namespace, so that no kill leaves a file behind."""
    return f"\0{name}"


def is_same_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def send_number(connection: socket.socket, number: int) -> None:
    connection.sendall(_NUMBER.pack(number))


def receive_number(connection: socket.socket) -> int | None:
    """None if the other side has gone."""
    try:
        data = connection.recv(_NUMBER.size, socket.MSG_WAITALL)
    except ConnectionError:
        return None
    return int(_NUMBER.unpack(data)[0]) if len(data) == _NUMBER.size else None
