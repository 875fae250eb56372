"""Runs the real `snakemake` in the working directory."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import write
from stagewise.cli.projects import write_project

CHECKOUT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
PATIENCE = 400  # seconds after which a test counts as hung


def make_project(settings):
    write_project(Path())
    for file in (CHECKOUT / "tests/project").glob("*.py"):
        shutil.copy(file, file.name)
    write(settings)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Run:
    def __init__(self, *arguments, cwd=None):
        self.log = Path(f"run-{time.monotonic_ns()}.log").absolute()
        cores = [] if "--profile" in arguments else ["--cores", "2"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [BIN / "snakemake", *cores, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=ENVIRONMENT,
                cwd=cwd,
                process_group=0,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def jobs(self):
        """The rules that ran, or that a dry run would run."""
        found = re.findall(r"^(?:local)?rule (\w+):$|\[stagewise\] Starting (\w+) ", self.output, re.MULTILINE)
        return {planned or started for planned, started in found} - {"all", "project", "check", "report"}

    def wait(self, ok=True):
        status = self.process.wait(PATIENCE)
        assert (status == 0) == ok, self.output
        return self

    def wait_for(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output

    def signal_all(self, number=signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@contextmanager
def started(*arguments, cwd=None):
    run = Run(*arguments, cwd=cwd)
    try:
        yield run
    finally:
        run.signal_all()
        run.process.wait()


def snakemake(*arguments, ok=True):
    with started(*arguments) as run:
        return run.wait(ok)
