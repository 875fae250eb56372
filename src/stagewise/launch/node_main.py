"""One node of a job that has several: python -m stagewise.launch.node_main PLAN STAGE THREADS NODE..."""

import argparse
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.launch import commands
from stagewise.launch.commands import start_relay
from stagewise.launch.processes import ChildProcesses
from stagewise.launch.signals import on_stop_signal, when_parent_dies
from stagewise.store import locks
from stagewise.store.atomic import wait_until_visible
from stagewise.store.job_groups import JobGroup
from stagewise.store.plans import load_plan, store_of
from stagewise.terminal import log, reporting_failure, start_logging
from stagewise.training.control.interruptions import INTERRUPTED, OUT_OF_TIME
from stagewise.training.parallel import rendezvous


def _write(line: str) -> None:
    with suppress(OSError):  # Slurm may end srun while the ranks are still saving
        os.write(1, line.encode())


def _check_task_placement(here: str, nodes: Sequence[str]) -> None:
    tasks, used = (int(os.environ.get(name, 0)) for name in ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"))
    if tasks != len(nodes) or used != len(nodes) or here not in nodes:
        raise StagewiseError(
            f"srun has started {tasks} task(s) on {used} node(s), not one on each of {', '.join(nodes)}."
        )


def main(plan: str, name: str, threads: int, nodes: list[str], program: str, job: str | None, place: list[int]) -> int:
    """Start this node's ranks, and return their joint exit status.

    If `job` is one of a group, `place` has the number of nodes in the jobs before it, and in all jobs.
    """
    here = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    start_logging(f"{name}, {here}")
    with reporting_failure(), commands.reserved_port() as port, ExitStack() as held:
        _check_task_placement(here, nodes)
        stage = load_plan(wait_until_visible(Path(plan))).stage(name)
        group = JobGroup.of(store_of(Path(plan)), stage.fingerprint)
        if job and here == nodes[0]:
            held.enter_context(locks.hold(group.step_lock(job), lambda holder: None))
        before, total = place or (0, len(nodes))
        index, count = before + nodes.index(here), stage.settings.resources.per_node
        start_relay(port, is_first_node=index == 0)
        environment = {rendezvous.PORT_VARIABLE: str(port)}
        ranks = commands.ranks([plan, name], count, threads, environment, index, total, program)
        processes = ChildProcesses.start(ranks, (), _write)

        def take_notice() -> None:
            if job:
                group.mark_leaving(job)
            processes.ask_to_stop()

        # Slurm kills a job's script at once, and gives only its steps time to save.
        when_parent_dies(processes.ask_to_stop)
        with on_stop_signal(take_notice):
            outcome = processes.wait()
    if outcome.error and outcome.error not in processes.errors:
        log.error("%s", outcome.error)
    if outcome.interrupted:
        return OUT_OF_TIME if outcome.out_of_time else INTERRUPTED
    return 1 if outcome.error else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("plan")
    parser.add_argument("name")
    parser.add_argument("threads", type=int)
    parser.add_argument("nodes", nargs="+")
    parser.add_argument("--program", default=commands.WORKER)
    parser.add_argument("--job")
    parser.add_argument("--place", type=int, action="append", default=[])
    sys.exit(main(**vars(parser.parse_args())))
