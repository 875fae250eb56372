"""One training process: python -m stagewise.training.rank PLAN STAGE. The launcher starts these."""

import logging
import os
import sys
import threading
from pathlib import Path

from stagewise.store.plans import load_plan
from stagewise.terminal import reporting_failure, start_logging
from stagewise.training.stopping import INTERRUPTED, Interrupted, StopRequest, on_stop_signal


def _end_with_launcher() -> None:
    """Standard input is the launcher's pipe, which closes when it dies."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        while os.read(pipe, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(plan: str, name: str) -> int:
    rank = int(os.environ["RANK"])
    start_logging(f"{name}, rank {rank}" if rank else name, logging.ERROR if rank else logging.INFO)
    _end_with_launcher()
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
            Conductor(stage, team, stop).train()
            team.leave()
        except Interrupted:
            return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
