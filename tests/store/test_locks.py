"""A stage's lock keeps out a holder of either kind of lock, and goes with its last descriptor."""

import fcntl
import subprocess
import sys
from pathlib import Path

import pytest

from stagewise.store import locks

LOCK = Path("locks/stage")


def refuse(holder):
    raise TimeoutError(holder)


def test_it_excludes_the_flock_of_the_first_release_both_ways():
    with locks.hold(LOCK, refuse), LOCK.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with LOCK.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert locks.is_held(LOCK)
        with pytest.raises(TimeoutError), locks.hold(LOCK, refuse):
            pass


def test_it_holds_where_flock_keeps_to_one_machine(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as two nodes of GPFS see it
    with locks.hold(LOCK, refuse):
        assert locks.is_held(LOCK)
        with pytest.raises(TimeoutError, match="process .* on .*, since"), locks.hold(LOCK, refuse):
            pass
    assert not locks.is_held(LOCK)


def test_a_child_holds_it_on_after_its_parent(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with locks.hold(LOCK, refuse) as descriptors:
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=descriptors)
    assert locks.is_held(LOCK)
    child.communicate(b"\n")
    assert not locks.is_held(LOCK)
