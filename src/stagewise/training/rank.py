"""One training process: python -m stagewise.training.rank PLAN STAGE. The launcher starts these."""

import logging
import math
import os
import sys
import time
from pathlib import Path

from stagewise.store.plans import load_plan
from stagewise.terminal import reporting_failure, start_logging
from stagewise.training import deadline
from stagewise.training.stopping import Interrupted, StopRequest, on_stop_signal, when_parent_dies


def main(plan: str, name: str) -> int:
    rank = int(os.environ["RANK"])
    start_logging(f"{name}, rank {rank}" if rank else name, logging.ERROR if rank else logging.INFO)
    when_parent_dies(lambda: os._exit(1))
    stop = StopRequest()
    with reporting_failure(), on_stop_signal(stop.request):
        try:
            import torch

            from stagewise.training.conductor import Conductor
            from stagewise.training.team import Team

            sys.path.insert(0, str(Path.cwd()))
            stage = load_plan(Path(plan)).stage(name)
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
            team = Team.join(stage.settings)
            end = None if rank else os.environ.get(deadline.VARIABLE)
            Conductor(stage, team, stop, seconds_left=float(end) - time.time() if end else math.inf).train()
            team.leave()
        except Interrupted as interruption:
            return interruption.status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
