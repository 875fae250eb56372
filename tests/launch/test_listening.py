"""Who can reach a stage's processes."""

import ipaddress
import json
import os
import socket
from pathlib import Path

from harness import config, train_on
from stagewise.launch.commands import KEY_VARIABLE, reserved_port, start_relay


def test_local_ranks_listen_on_loopback_only():
    assert train_on(2, config(callbacks=["gadgets.Listeners"])).record().state == "done"
    addresses = [address for rank in "01" for address in json.loads(Path(f"listeners-{rank}").read_text())]
    assert len(addresses) >= 3  # the store's, and Gloo's of each rank
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def test_the_first_node_lets_in_only_those_with_the_jobs_key(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as store, reserved_port() as public, reserved_port() as of_second:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(public))
        for port, is_first in ((store.getsockname()[1], True), (of_second, False)):
            os.environ[KEY_VARIABLE] = "right"
            start_relay(port, is_first_node=is_first)
        with socket.create_connection(("127.0.0.1", public)) as stranger:
            stranger.sendall(b"wrong\n")
            assert stranger.recv(1) == b""
        with socket.create_connection(("127.0.0.1", of_second)) as rank:
            rank.sendall(b"hello")
            with store.accept()[0] as first_to_arrive:
                assert first_to_arrive.recv(5) == b"hello"
                first_to_arrive.sendall(b"welcome")
                assert rank.recv(7) == b"welcome"
