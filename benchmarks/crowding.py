"""The demo's transformer with two threads, on an idle machine and beside a process that is always busy."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import steps
from benchmarks.measuring import Row, interleaved, plan_of, ratio_row, run, runner_for
from stagewise.runtime import threads

STEPS, ROUNDS = 60, 9


def _speed(count: int, *, as_openmp_comes: bool = False, crowded: bool = False) -> float:
    variables = threads.variables(count)
    if as_openmp_comes:
        variables["GOMP_SPINCOUNT"] = "300000"  # its default, which Stagewise leaves alone once it is named
    settings = [f"{name}={value}" for name, value in variables.items()]
    shutil.rmtree("results", ignore_errors=True)
    Path("speed").unlink(missing_ok=True)
    with ExitStack() as stack:
        if crowded:
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        run("env", *settings, sys.executable, "-m", "benchmarks.crowding")
    return float(Path("speed").read_text())


def rows() -> Iterator[Row]:
    crowded = interleaved({str(count): partial(_speed, count, crowded=True) for count in (2, 1)}, ROUNDS).values()
    what = "The demo's steps a second with two threads, beside a busy process"
    yield ratio_row(what, "one thread", *crowded, "steps/s", "≥ 0.8")
    sides = {"ours": partial(_speed, 2), "theirs": partial(_speed, 2, as_openmp_comes=True)}
    idle = interleaved(sides, ROUNDS).values()
    yield ratio_row("The same on an idle machine", "OpenMP's own way to wait", *idle, "steps/s", "≥ 0.95")


if __name__ == "__main__":
    threads.resize_pools()
    runner_for(plan_of(steps.transformer(STEPS)).stages[0]).train()
