"""Where and for how long a stage's processes wait for each other. The launcher needs this without torch."""

import os
import socket

LOOPBACK = "127.0.0.1"
PORT_VARIABLE = "STAGEWISE_STORE_PORT"
"""On several nodes, the port on this node's loopback that leads to rank 0's store. Otherwise that is MASTER_PORT."""
ARRIVAL_SECONDS = float(os.environ.get("STAGEWISE_ARRIVAL_SECONDS", 5 * 60))


def store_port() -> int:
    return int(os.environ.get(PORT_VARIABLE) or os.environ["MASTER_PORT"])


def keep_to_loopback() -> None:
    """Make Gloo and NCCL listen on loopback instead of the host name's address, for ranks on one machine."""
    interface = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
