"""One training process: python -m stagewise.launch.worker_main PLAN STAGE. The launcher starts these."""

import logging
import math
import os
import sys
import time
from pathlib import Path

from stagewise.launch.signals import Interrupted, StopRequest, on_stop_signal, when_parent_dies
from stagewise.store.plans import load_plan
from stagewise.terminal import reporting_failure, start_logging
from stagewise.training.control import deadline


def main(plan: str, name: str) -> int:
    rank = int(os.environ["RANK"])
    start_logging(f"{name}, rank {rank}" if rank else name, logging.ERROR if rank else logging.INFO)
    when_parent_dies(lambda: os._exit(1))
    stop = StopRequest()
    with reporting_failure(), on_stop_signal(stop.request):
        try:
            import torch

            from stagewise.training.parallel.process_group import ProcessGroup
            from stagewise.training.runner import StageRunner

            sys.path.insert(0, str(Path.cwd()))
            stage = load_plan(Path(plan)).stage(name)
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
            process_group = ProcessGroup.join(stage.settings)
            end = None if rank else os.environ.get(deadline.VARIABLE)
            StageRunner(stage, process_group, stop, seconds_left=float(end) - time.time() if end else math.inf).train()
            process_group.leave()
        except Interrupted as interruption:
            return interruption.status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
