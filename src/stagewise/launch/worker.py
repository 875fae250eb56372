"""One training process. The launcher starts these."""

import logging
import math
import os
import sys
import time
from pathlib import Path

from stagewise.launch import commands
from stagewise.launch.signals import on_stop_signal, when_parent_dies
from stagewise.runtime import threads
from stagewise.runtime.imports import importing_libraries
from stagewise.store.plans import load_plan, store_of
from stagewise.terminal import reporting_failure, start_logging
from stagewise.training.control import interruptions
from stagewise.training.control.interruptions import Interrupted, StopRequest


def main() -> int:
    """Train as one rank, and return the exit status."""
    plan, name = sys.argv[1:]
    rank = int(os.environ["RANK"])
    if rank == 0:
        start_logging(name)
    else:
        start_logging(f"{name}, rank {rank}", logging.ERROR)
    when_parent_dies(lambda: os._exit(1))
    stop = StopRequest()
    with reporting_failure(), on_stop_signal(stop.request):
        try:
            _train(Path(plan), name, stop)
        except Interrupted as interruption:
            return interruption.status
    return 0


def _train(plan_file: Path, name: str, stop: StopRequest) -> None:
    with importing_libraries():  # imported late, so that stop signals work during these slow imports
        from stagewise.training.parallel.process_group import ProcessGroup
        from stagewise.training.runner import run_stage

    sys.path.insert(0, str(Path.cwd()))  # the user's modules
    stage = load_plan(plan_file).stage(name)
    stage = stage.on_nodes(commands.nodes_of_launch(stage.settings.resources.per_node))
    threads.resize_pools()
    process_group = ProcessGroup.join(stage.settings)
    seconds_left = math.inf
    if process_group.rank == 0 and interruptions.VARIABLE in os.environ:
        seconds_left = float(os.environ[interruptions.VARIABLE]) - time.time()
    run_stage(store_of(plan_file), stage, process_group, stop, seconds_left=seconds_left)
    process_group.leave()
