import ctypes
import os
import subprocess
import sys
import threading

import pytest
import threadpoolctl
import torch  # noqa: F401 (it loads OpenMP)

from running import wait_for
from stagewise.runtime import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long threads wait")


@pytest.mark.parametrize(("waited", "is_crowded"), [(0.001, False), (0.1, True)])
def test_cores_are_crowded_when_threads_wait_for_them(monkeypatch, waited, is_crowded):
    readings = iter([{"1": [0, 0], "ended": [9e9, 9e9]}, {"1": [0.4e9, waited * 1e9], "new": [0, 9e9]}])
    monkeypatch.setattr(threads, "_thread_times", lambda: next(readings))
    assert next(threads.crowding()) == is_crowded


def test_a_process_notices_a_busy_one_on_its_core():
    program = """
from threading import Thread
from stagewise.runtime import threads
Thread(target=exec, args=["while True: pass"], daemon=True).start()
print(next(threads.crowding()))
"""
    core = {min(os.sched_getaffinity(0))}
    options = {"preexec_fn": lambda: os.sched_setaffinity(0, core), "text": True}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], **options) as busy:
        try:
            assert subprocess.check_output([sys.executable, "-c", program], **options).strip() == "True"
        finally:
            busy.kill()


def test_openmp_has_more_threads_than_cores_for_as_long_as_it_is_to_spin_briefly():
    library = threadpoolctl.ThreadpoolController().select(prefix="libgomp").info()[0]["filepath"]
    before, added = threads._thread_times().keys(), set()

    def note_threads():
        added.update(threads._thread_times().keys() - before)

    holder = threading.Thread(target=threads.spin_briefly, args=[ctypes.CDLL(library), note_threads])
    holder.start()
    holder.join()
    assert len(added) == len(os.sched_getaffinity(0)) + 1
    wait_for(lambda: added.isdisjoint(threads._thread_times()))
