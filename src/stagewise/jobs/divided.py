"""An evaluation under fsdp, which starts its ranks as a training job does. Each calls `main`."""

import logging
import os
import pkgutil
import sys
from pathlib import Path

from stagewise.config.hub_repositories import using_pins
from stagewise.errors import StagewiseError
from stagewise.jobs.command_line import run_job
from stagewise.jobs.kinds import KINDS
from stagewise.launch import commands
from stagewise.launch.processes import ChildProcesses
from stagewise.launch.signals import when_parent_dies
from stagewise.launch.training_job import rank_commands
from stagewise.store.job_context import JobContext
from stagewise.store.plans import load_plan, store_of
from stagewise.store.recording import watched
from stagewise.terminal import log, reporting_failure, start_logging
from stagewise.training.parallel.fsdp.shard_guard import NEEDS_ONE_PROCESS

_KIND, _ARGUMENT = "STAGEWISE_JOB_KIND", "STAGEWISE_JOB_ARGUMENT"


def _show(line: str) -> None:
    if NEEDS_ONE_PROCESS not in line:  # which is no error of the job
        sys.stderr.write(line)


def run_divided(kind: str, job: JobContext) -> None:
    os.environ.update({_KIND: kind, _ARGUMENT: job.argument})
    with commands.reserved_port() as port:
        ranks = rank_commands(job, port, program=__name__)
        processes = ChildProcesses.start(ranks, (), _show)
        outcome = processes.wait()
    if reason := next((error for error in processes.errors if NEEDS_ONE_PROCESS in error), None):
        log.info("%s", reason)
        run_job(kind, job)
    elif outcome.error or outcome.interrupted:
        measures = KINDS[kind].measures
        section = measures and measures(job.stage, job.argument)
        raise StagewiseError(
            f"{outcome.error or 'It was interrupted.'} (Under fsdp, it ran on several processes. If the weights fit on "
            f"one device, {section}.divided: false runs it on one.)"
        )


def main() -> None:
    """Evaluate as one rank. Rank 0 records what the output is made from, and writes it."""
    plan_file, key = Path(sys.argv[1]), sys.argv[2]
    rank, kind, argument = int(os.environ["RANK"]), os.environ[_KIND], os.environ[_ARGUMENT]
    start_logging(f"{key}, rank {rank}" if rank else key, logging.ERROR if rank else logging.INFO)
    when_parent_dies(lambda: os._exit(1))
    sys.path.insert(0, str(Path.cwd()))  # the user's modules
    with reporting_failure():
        store, stage = store_of(plan_file), load_plan(plan_file).stage(key)
        output = KINDS[kind].output(store.folder(stage.fingerprint), stage, argument)
        job = JobContext(store, stage, output, argument, plan_file, rank=rank)
        function = pkgutil.resolve_name(KINDS[kind].function)
        if rank == 0:
            run_job(kind, job)
            return
        with using_pins(store.pinned_folder), watched(store, stage, output):
            function(job)
