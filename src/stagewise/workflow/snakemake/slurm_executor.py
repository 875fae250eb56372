"""What a run on Slurm does beyond Snakemake's plugin, which it watches from the submitting machine.

The plugin knows one answer to a job that ends unfinished, a retry, and nothing of the jobs of an earlier run.
"""

import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from stagewise import slurm
from stagewise.errors import StagewiseError
from stagewise.store import atomic, submissions
from stagewise.store.folders import StageFolder, Store

log = logging.getLogger(__name__)

_LOG_LINES = 25


class SlurmSupervisor:
    """Stands between Snakemake's scheduler and four methods of the plugin's executor."""

    def __init__(self, scheduler: Any, store: Store, training: Mapping[str, StageFolder], plan_file: Path) -> None:
        """`training` holds the folder of each training rule."""
        self.scheduler = scheduler
        self.store = store
        self.training = training
        self.plan_file = plan_file
        self.executor = scheduler._executor
        self.plugin_submit = self.executor.run_job
        self.plugin_submitted = self.executor.report_job_submission
        self.plugin_check = self.executor.check_active_jobs
        self.plugin_failed = self.executor.report_job_error
        self.followed: set[str] = set()  # the ids of jobs that an earlier run submitted
        self.steps: dict[str, int] = {}  # by rule, the saved step when its job was submitted

    def install(self) -> None:
        """From here on, the executor's methods are this object's."""
        self.executor.run_job = self.submit
        self.executor.report_job_submission = self.submitted
        self.executor.check_active_jobs = self.check
        self.executor.report_job_error = self.failed

    def submit(self, job: Any) -> None:
        """Submit a job, unless an earlier run's is still at it or its stage is finished."""
        try:  # this is a thread of the plugin's, in which an error would be lost
            if folder := self.training.get(job.name):
                self.steps[job.name] = folder.record().step or 0
            if earlier := self._earlier_job(job):
                log.info("Slurm job %s of an earlier run is still at %s. Following it.", earlier, job.name)
                self.followed.add(earlier)
                self.plugin_submitted(SubmittedJobInfo(job, earlier, {"slurm_logfile": None}))
            elif folder and not folder.is_outdated() and folder.restore_result_names():
                self.scheduler.finish_callback(job)
            else:
                self.plugin_submit(job)
        except (StagewiseError, OSError) as error:
            self.plugin_failed(SubmittedJobInfo(job), str(error))

    def _earlier_job(self, job: Any) -> str | None:
        """The id of a job for the same output that Slurm still holds."""
        submission = submissions.last_submission(self.store, Path(job.output[0]))
        while submission and (state := submission.state_in(slurm.queue())):
            if state != "COMPLETING":
                return submission.number
            time.sleep(2)  # it may still be saving, and may or may not come back
        return None

    def submitted(self, info: Any) -> None:
        """Note the job's id, by which a later run finds it."""
        submission = submissions.Submission(info.external_jobid, self.executor.run_uuid, str(self.plan_file))
        with suppress(StagewiseError):  # the stage's lock still keeps a second job out
            submissions.save_submission(self.store, Path(info.job.output[0]), submission)
        self.plugin_submitted(info)

    async def check(self, active: list[Any]) -> AsyncIterator[Any]:
        """Yield the jobs that are still active, and report those that have ended.

        The plugin would wait for ever for a job that is another run's, cancelled, or evicted and not requeued.
        """
        waiting = [info async for info in self.plugin_check(active)]
        queue = None
        with suppress(slurm.SlurmError):  # the next round asks again
            queue = slurm.queue() if waiting else {}
        for info in waiting:
            number = info.external_jobid
            state = None if queue is None else _state(number, queue)
            if number in self.followed and queue is not None and state in (None, *slurm.ENDED):
                if state == "COMPLETED" or (state is None and all(map(os.path.exists, info.job.output))):
                    self.executor.report_job_success(info)
                else:
                    self.failed(info, f"Slurm job {number} has ended as {state or 'unfinished'}. ")
            elif state in ("CANCELLED", *slurm.EVICTED):
                self.failed(info, f"Slurm job {number} has ended as {state}. ")
            else:
                yield info

    def failed(self, info: Any, msg: str | None = None, **details: Any) -> None:
        """Decide whether a job that ended unfinished is submitted again, and whether that uses up a retry."""
        job, number = info.job, info.external_jobid
        if number is None or job.is_group():
            self.plugin_failed(info, msg, **details)
            return
        state, progressed, out_of_time = None, False, False
        with suppress(StagewiseError):
            state = _state(number, slurm.queue())
            if folder := self.training.get(job.name):
                atomic.refresh_listing(folder.path)
                record = folder.record()
                progressed = (record.step or 0) > self.steps[job.name]
                out_of_time = record.state == "interrupted" and record.out_of_time
        cancelled = state == "CANCELLED" or "'CANCELLED'" in (msg or "")
        timed_out = state == "TIMEOUT" or "'TIMEOUT'" in (msg or "")
        if cancelled:
            job.rule.restart_times = 0
            log.info("Slurm job %s was cancelled, so %s is not submitted again.", number, job.name)
        elif state in slurm.EVICTED or (progressed and (timed_out or out_of_time)):
            job.rule.restart_times += 1
            log.info("Slurm job %s had to leave, and was not requeued. Submitting %s again.", number, job.name)
            self.scheduler.error_callback(job)
            return
        elif timed_out:
            log.error("%s reached its time limit with no progress saved. Raise resources.runtime.", job.name)
        self.plugin_failed(info, msg, **details)
        if not cancelled:
            _show_log(job, info.aux.get("slurm_logfile"))


def _state(number: str, queue: dict[str, slurm.QueuedJob]) -> str | None:
    return queue[number].state if number in queue else slurm.recorded_state(number)


def _show_log(job: Any, slurm_log: Path | None) -> None:
    """Show the end of the rule's log or, if the job never came that far, of Slurm's."""
    for path in filter(None, [*job.log, slurm_log]):
        with suppress(OSError), Path(path).open(errors="replace") as file:
            if lines := deque(file, _LOG_LINES):
                log.info("%s ends with:\n%s", path, "".join(lines))
                return
