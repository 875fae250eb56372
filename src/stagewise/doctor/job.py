"""The test job, which starts its ranks as a training job does: python -m stagewise.doctor.job PLAN THREADS [JOB]"""

import sys
from pathlib import Path

from stagewise.doctor import findings
from stagewise.errors import StagewiseError
from stagewise.launch import commands
from stagewise.launch.processes import ChildProcesses
from stagewise.launch.training_job import rank_commands
from stagewise.runtime import slurm
from stagewise.store.job_context import JobContext
from stagewise.store.plans import load_plan
from stagewise.terminal import log, reporting_failure, start_logging


def main(plan: str, threads: str, slurm_job: str | None = None) -> None:
    trial = findings.Trial(Path(plan))
    (stage,) = load_plan(trial.plan_file).stages
    if slurm_job:
        with trial.trying(findings.REQUEUEING, "the job"):
            slurm.seconds_left(slurm_job)
            if not slurm.may_be_requeued(slurm_job):
                raise StagewiseError("Slurm reports Requeue=0.")
    job = JobContext(trial.store, stage, trial.output, "", trial.plan_file, int(threads), slurm_job)
    with commands.reserved_port() as port:
        ranks = rank_commands(job, port, program="stagewise.doctor.rank")
        outcome = ChildProcesses.start(ranks, (), lambda line: print(line, end="")).wait()
    if outcome.error:
        log.error("%s", outcome.error)
    trial.output.touch()


if __name__ == "__main__":
    start_logging("doctor")
    with reporting_failure():
        main(*sys.argv[1:])
