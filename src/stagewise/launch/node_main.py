"""One node of a job that has several: python -m stagewise.launch.node_main PLAN STAGE THREADS NODE..."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.launch import commands
from stagewise.launch.processes import ChildProcesses
from stagewise.launch.signals import INTERRUPTED, OUT_OF_TIME, on_stop_signal, when_parent_dies
from stagewise.store.atomic import wait_until_visible
from stagewise.store.plans import load_plan
from stagewise.terminal import log, reporting_failure, start_logging


def _write(line: str) -> None:
    with suppress(OSError):  # Slurm may end srun while the ranks are still saving
        os.write(1, line.encode())


def main(plan: str, name: str, threads: str, *nodes: str) -> int:
    here = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    start_logging(f"{name}, {here}")
    with reporting_failure():
        started = [int(os.environ.get(f"SLURM_STEP_NUM_{what}", 0)) for what in ("TASKS", "NODES")]
        if started != [len(nodes)] * 2 or here not in nodes:
            raise StagewiseError(
                f"srun has started {started[0]} task(s) on {started[1]} node(s), not one on each of {', '.join(nodes)}."
            )
        count = load_plan(wait_until_visible(Path(plan))).stage(name).settings.resources.per_node
        processes = ChildProcesses(
            commands.ranks([plan, name], count, int(threads), {}, nodes.index(here), len(nodes)), None, _write
        )
        # Slurm kills a job's script at once, and gives only its steps time to save.
        when_parent_dies(processes.ask_to_stop)
        with on_stop_signal(processes.ask_to_stop):
            outcome = processes.wait()
    if outcome.error and outcome.error not in processes.errors:
        log.error("%s", outcome.error)
    return OUT_OF_TIME if outcome.out_of_time else INTERRUPTED if outcome.interrupted else int(bool(outcome.error))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
