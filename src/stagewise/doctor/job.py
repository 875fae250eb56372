"""The test job, which starts its ranks as a training job does: python -m stagewise.doctor.job PLAN THREADS [JOB]"""

import sys
import time
from pathlib import Path

from stagewise.doctor import findings
from stagewise.errors import StagewiseError
from stagewise.launch import commands
from stagewise.launch.elastic import sizing
from stagewise.launch.elastic.member import Member
from stagewise.launch.processes import ChildProcesses
from stagewise.launch.training_job import rank_commands
from stagewise.runtime import slurm
from stagewise.store import locks
from stagewise.store.job_context import JobContext
from stagewise.store.plans import load_plan
from stagewise.terminal import log, reporting_failure, start_logging

_RANK = "stagewise.doctor.rank"
_SECONDS_FOR_NODES = 120


def _show(line: str) -> None:
    print(line, end="")


def main(plan: str, threads: str, slurm_job: str | None = None) -> None:
    trial = findings.Trial(Path(plan))
    (stage,) = load_plan(trial.plan_file).stages
    job = JobContext(trial.store, stage, trial.output, "", trial.plan_file, int(threads), slurm_job)
    if slurm_job and stage.settings.resources.has_range:
        command = [sys.executable, "-P", "-u", "-m", "stagewise.doctor.job", plan, threads]
        _try_group(trial, Member(job, command, _RANK))
        return
    if slurm_job:
        with trial.trying(findings.REQUEUEING, "the job"):
            slurm.seconds_left(slurm_job)
            if not slurm.may_be_requeued(slurm_job):
                raise StagewiseError("Slurm reports Requeue=0.")
    with commands.reserved_port() as port:
        outcome = ChildProcesses.start(rank_commands(job, port, program=_RANK), (), _show).wait()
    if outcome.error:
        log.error("%s", outcome.error)
    trial.output.touch()


def _try_group(trial: findings.Trial, member: Member) -> None:
    """The first job runs alone, and then with a second one that it has submitted."""
    group = member.group
    with member.joined():
        if group.launch():
            while not member.must_leave and locks.is_held(group.leader_lock):
                member.follow(_show)
            return
        with locks.hold(group.leader_lock, lambda holder: None):
            try:
                if error := member.lead([member.allocation], _show).error:
                    log.error("%s", error)
                _try_growth(trial, member)
            finally:
                group.close(slurm.queue(), spare_running=True)
    trial.output.touch()


def _try_growth(trial: findings.Trial, member: Member) -> None:
    group, own = member.group, [member.allocation]
    larger = sizing.next_count(sizing.size_of(own), member.job.stage.settings.node_counts)
    with trial.trying(findings.SUBMITTING, "the job"):
        member.request_standby([member.number])
        if larger:
            member.request_growth(larger - sizing.size_of(own), own)
    give_up_at = time.monotonic() + _SECONDS_FOR_NODES
    while any(request.excluded for request in group.waiting()) and time.monotonic() < give_up_at:
        time.sleep(1)
    if others := [job for job in group.running() if job.number != member.number]:
        with trial.trying(findings.RESIZING, "the jobs"):
            if error := member.lead([*own, *others], _show).error:
                raise StagewiseError(error)


if __name__ == "__main__":
    start_logging("doctor")
    with reporting_failure():
        main(*sys.argv[1:])
