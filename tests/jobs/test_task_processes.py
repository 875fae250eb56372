"""A task's processes end with it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import STORE, config, plan, run_job
from running import CHECKOUT, ENVIRONMENT, PATIENCE, wait_for
from stagewise.store.plans import save_plan

WRITER = """
import os, subprocess
from pathlib import Path

def rows(out):
    is_first = not Path("worker").exists()
    loop = "while true; do echo old >> $0/rows; sleep 0.05; done" if is_first else "seq 25 >> $0/rows"
    worker = subprocess.Popen(["sh", "-c", loop, out], start_new_session=True)
    Path("pids").write_text(f"{os.getpid()} {worker.pid}")
    Path("pids").replace("worker")
    worker.wait()
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("victim", ["job", "function", "process group"])
def test_a_killed_task_takes_its_subprocess_along(victim):
    Path("writer.py").write_text(WRITER)
    made = plan(config(tasks={"t": {"run": "writer.rows"}}))
    words = [sys.executable, CHECKOUT / "scripts/job.py", "--kind=task", save_plan(STORE, made), "t"]
    with subprocess.Popen(words, env=ENVIRONMENT, process_group=0) as job:
        wait_for(Path("worker").exists)
        function, worker = map(int, Path("worker").read_text().split())
        os.kill({"job": job.pid, "function": function, "process group": -job.pid}[victim], signal.SIGKILL)
    try:
        subprocess.run(words, env=ENVIRONMENT, check=True)
        assert not is_running(worker)
    finally:
        if is_running(worker):
            os.kill(worker, signal.SIGKILL)
    rows = STORE.folder(made.tasks[0].fingerprint).path / "files/rows"
    assert rows.read_text().split() == [str(number) for number in range(1, 26)]


@pytest.mark.slow
def test_a_process_that_a_command_leaves_behind_ends_before_the_task_counts():
    shell = "setsid sh -c 'echo $$ > $0/pid; exec sleep 30' ${out} &> /dev/null &"
    (task,) = plan(config(tasks={"t": {"shell": shell}})).tasks
    run_job("task", task)
    pid = int((STORE.folder(task.fingerprint).path / "files/pid").read_text())
    wait_for(lambda: not is_running(pid) or psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
    assert not is_running(pid)


def test_a_function_can_use_a_pool_of_spawned_processes():
    body = "with multiprocessing.get_context('spawn').Pool(1) as pool:\n        return sum(pool.map(abs, [-1, -2]))"
    Path("pooled.py").write_text(f"import multiprocessing\ndef run(out):\n    {body}\n")
    made = plan(config(tasks={"t": {"run": "pooled.run"}}))
    words = [sys.executable, CHECKOUT / "scripts/job.py", "--kind=task", save_plan(STORE, made), "t"]
    subprocess.run(words, env=ENVIRONMENT, check=True, timeout=PATIENCE)
    assert STORE.folder(made.tasks[0].fingerprint).record().task.metrics == {"value": 3}
