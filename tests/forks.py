"""Real processes that start in no time: forks of a server that has imported the libraries."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import sys
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch

import towers
from stagewise.launch.commands import reserved_port
from stagewise.launch.processes import Outcome
from stagewise.launch.signals import on_stop_signal
from stagewise.store.folders import Store
from stagewise.terminal import ERROR, reporting_failure, start_logging
from stagewise.training.control.interruptions import INTERRUPTED, Interrupted, StopRequest
from stagewise.training.parallel.fsdp import call_order
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.runner import run_stage

LOG = Path("ranks.log")
_SECONDS = int(os.environ.get("FORK_SECONDS", 240))  # after which the ranks are taken to hang
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "stagewise.training.runner",
        "stagewise.training.parallel.fsdp.strategy",
        "stagewise.training.parallel.zero",
        "stagewise.training.state.shard_writer",
        "torch._dynamo",
    ]
)


def train(stage, context=_context):
    """One attempt. What the ranks print is in LOG, and their peak memory before and after in memory-<rank>."""
    LOG.write_text("")
    with reserved_port() as port:
        ranks = [
            context.Process(target=_rank, args=(stage, rank, port, Path.cwd()))
            for rank in range(stage.settings.resources.world_size)
        ]
        try:
            for rank in ranks:
                rank.start()
            while running := [rank for rank in ranks if rank.is_alive()]:
                has_failed = any(rank.exitcode not in (None, 0, INTERRUPTED) for rank in ranks)
                if not wait([rank.sentinel for rank in running], 2 if has_failed else _SECONDS):
                    break
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
    statuses = {rank.exitcode for rank in ranks}
    print(LOG.read_text())
    if statuses <= {0, INTERRUPTED}:
        return Outcome(interrupted=INTERRUPTED in statuses)
    errors = [line.partition(ERROR)[2] for line in LOG.read_text().splitlines() if ERROR in line]
    return Outcome(error=errors[0] if errors else f"exit statuses {statuses}")


def _rank(stage, rank, port, folder):
    gc.freeze()  # a collection would copy all of the server's memory
    os.chdir(folder)
    sys.stdout = sys.stderr = LOG.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stderr.fileno(), descriptor)
    faulthandler.dump_traceback_later(_SECONDS - 5)
    start_logging(f"rank {rank}", logging.ERROR if rank else logging.INFO)
    size = str(stage.settings.resources.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    call_order.PATIENCE = timedelta(seconds=5)
    torch.set_num_threads(1)
    stop = StopRequest()
    with reporting_failure(), on_stop_signal(stop.request):
        try:
            process_group = ProcessGroup.join(stage.settings)
            before = towers.peak_memory()
            run_stage(Store(), stage, process_group, stop)
            Path(f"memory-{rank}").write_text(f"{before} {towers.peak_memory()}")
            process_group.leave()
        except Interrupted:
            sys.exit(INTERRUPTED)
