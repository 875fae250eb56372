"""The threads that send in the background, on a file system that fails now and then."""

import errno
import os
import threading
from pathlib import Path

import pytest

from harness import STORE, command, plan, run_all
from remotes import PLAIN, manifests, with_remote
from running import wait_for
from stagewise.config.load import load_config
from stagewise.store.source_archives import sources_for
from stagewise.workflow.remote_run import RemoteRun


@pytest.fixture
def failed_listings(monkeypatch):
    """In other threads, listing a stage's evaluations fails, as it may on NFS, as often as this counter allows."""
    left, scandir = [0], os.scandir

    def listing(path):
        if left[0] and Path(str(path)).name == "evaluations" and threading.current_thread() != threading.main_thread():
            left[0] -= 1
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", listing)
    return left


def test_sending_goes_on_after_a_listing_has_failed(remote, failed_listings):
    settings = with_remote(PLAIN, remote)
    run_all(settings)
    run = RemoteRun(STORE, load_config(), sources_for(STORE, "toy"))
    run.remote.connect(writes=True)
    run.watch(plan(settings))
    failed_listings[0] = 1
    run.sender.start()
    wait_for(lambda: manifests(remote))
    run.sender.finish()
    assert failed_listings == [0]


def test_a_folder_that_stays_unreadable_fails_the_push(remote, failed_listings):
    run_all(with_remote(PLAIN, remote))
    failed_listings[0] = 10**6
    assert "Stale file handle" in command("push", ok=False)
    failed_listings[0] = 0
    assert "Sent a." in command("push")
