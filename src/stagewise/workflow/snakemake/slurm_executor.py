"""Extends Snakemake's Slurm plugin, on the submitting machine.

On its own, the plugin spends a retry on every job that ends unfinished, and ignores the jobs of earlier runs.
"""

import logging
import math
import os
import shlex
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from stagewise.errors import StagewiseError
from stagewise.runtime import slurm
from stagewise.store import atomic, submissions
from stagewise.store.folders import StageFolder, Store
from stagewise.store.job_groups import JobGroup, Request, Template, sized
from stagewise.workflow.snakemake.slurm_plugins import accept_any_gpu_model, extend_sbatch

log = logging.getLogger(__name__)

_LOG_LINES = 25
_SECONDS_BETWEEN_REMINDERS = 600
_SECONDS_BETWEEN_TRIES = 5
_POLL_INTERVAL_PER_AGE = 0.1
_CONVERTED_HERE_BYTES = float(os.environ.get("STAGEWISE_CONVERT_HERE_GB", 20)) * 1e9
_OTHER_CLUSTER = ("cluster", "clusters", "slurm_cluster")  # these resources send a job where squeue cannot see it


class SlurmSupervisor:
    """Wraps six methods of the plugin's executor."""

    def __init__(
        self,
        scheduler: Any,
        store: Store,
        training: Mapping[str, StageFolder],
        converting: Mapping[str, StageFolder],
        plan_file: Path,
        reserve: Callable[[str], None],
        groups: Mapping[str, JobGroup],
    ) -> None:
        """`training` and `converting` map the names of those rules to stage folders. `groups` is for the ranges."""
        self.scheduler = scheduler
        self.store = store
        self.training = training
        self.converting = converting
        self.plan_file = plan_file
        self.reserve = reserve
        self.groups = groups
        self.executor = scheduler._executor
        self.plugin_cancel = self.executor.cancel_jobs
        self.plugin_submit = self.executor.run_job
        self.plugin_submitted = self.executor.report_job_submission
        self.plugin_check = self.executor.check_active_jobs
        self.plugin_failed = self.executor.report_job_error
        self.plugin_succeeded = self.executor.report_job_success
        self.reported: set[str] = set()  # ids of the jobs whose end was reported to Snakemake
        self.warned_at: dict[str, float] = {}  # when each warning was last given
        self.steps: dict[str, int] = {}  # by rule, the saved step when its job was submitted
        self.last_submitted = time.monotonic()

    def install(self) -> None:
        """Replace the executor's methods with this object's."""
        self.executor.run_job = self.submit
        self.executor.report_job_submission = self.submitted
        self.executor.check_active_jobs = self.check
        self.executor.report_job_error = self.failed
        self.executor.report_job_success = self.succeeded
        self.executor.cancel_jobs = self.cancel
        accept_any_gpu_model()
        extend_sbatch(self._open_group)

    def _open_group(self, job: Any, command: str) -> list[str]:
        """Save how a group's first job is submitted, for the jobs that it will submit. Return its further options."""
        if (group := self.groups.get(job.name)) is None:
            return []
        options = shlex.split(os.path.expandvars(command))[1:]
        group.open(Template(options=options, name=self.executor.run_uuid, plan=str(self.plan_file)))
        return sized(job.resources.nodes)

    def cancel(self, active: list[Any]) -> None:
        """Cancel the jobs that Snakemake follows, with the others of their groups."""
        groups = [self.groups[info.job.name] for info in active if info.job.name in self.groups]
        queue = (self._queue() if groups else None) or {}
        for group in groups:
            group.close(queue)
        self.plugin_cancel(active)

    def _warn_periodically(self, message: str) -> None:
        if time.monotonic() - self.warned_at.get(message, -math.inf) > _SECONDS_BETWEEN_REMINDERS:
            self.warned_at[message] = time.monotonic()
            log.warning("%s", message)

    def _queue(self) -> dict[str, slurm.QueuedJob] | None:
        try:
            return slurm.queue()
        except slurm.SlurmError as error:
            self._warn_periodically(f"Slurm does not answer, so the run waits for it. Running jobs continue. {error}")
            return None

    def _wait_for_queue(self) -> dict[str, slurm.QueuedJob]:
        """Wait until Slurm answers, and return its queue. Submitting during an outage would use up a retry."""
        while (queue := self._queue()) is None:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return queue

    def submit(self, job: Any) -> None:
        """Submit a job, unless an earlier run's job is still queued or running, or the stage is finished."""
        try:  # this runs in one of the plugin's threads, where an exception would be lost
            if folder := self.training.get(job.name):
                self.steps[job.name] = folder.record().step or 0
            if earlier := self._earlier_job(job):
                log.info("Slurm job %s of an earlier run is still working on %s. Following it.", earlier, job.name)
                self.plugin_submitted(SubmittedJobInfo(job, earlier, {"slurm_logfile": None}))
            elif folder and not folder.is_built_on_replaced() and folder.restore_result_names():
                self.scheduler.finish_callback(job)
            elif self._is_small_conversion(job):
                self.scheduler._local_executor.run_jobs([job])
            else:
                self.reserve(job.name)
                self.plugin_submit(job)
        except (StagewiseError, OSError) as error:
            self.plugin_failed(SubmittedJobInfo(job), str(error))

    def _is_small_conversion(self, job: Any) -> bool:
        """Whether the job converts a small checkpoint, which is a copy that needs almost no memory."""
        folder = self.converting.get(job.name)
        result = folder.final_checkpoint() if folder else None
        return result is not None and result.stat().st_size < _CONVERTED_HERE_BYTES

    def _earlier_job(self, job: Any) -> str | None:
        """Return the id of a queued or running job with the same output."""
        submission = submissions.last_submission(self.store, Path(job.output[0]))
        queue = self._wait_for_queue()
        if folder := self.training.get(job.name):
            group = JobGroup.of(self.store, folder.fingerprint)
            if queued := group.queued(queue):
                return queued[0]
            while group.running():  # its last jobs are still saving
                time.sleep(2)
        while submission and (state := submission.state_in(queue)):
            if state != "COMPLETING":
                return submission.number
            time.sleep(2)  # it may still be saving, and may or may not be requeued
            queue = self._wait_for_queue()
        return None

    def submitted(self, info: Any) -> None:
        """Save the job's id, so that a later run can find the job."""
        self.last_submitted = time.monotonic()
        submission = submissions.Submission(info.external_jobid, self.executor.run_uuid, str(self.plan_file))
        with suppress(StagewiseError):  # the stage's lock still keeps a second job out
            submissions.save_submission(self.store, Path(info.job.output[0]), submission)
            if (group := self.groups.get(info.job.name)) and not group.requests():
                group.add_request(
                    Request(number=submission.number, size=info.job.resources.nodes, submitted=time.time())
                )
        self.plugin_submitted(info)

    async def check(self, active: list[Any]) -> AsyncIterator[Any]:
        """Yield the jobs that are still active, and report those that have ended.

        The plugin queries only Slurm's accounting. It would wait forever while that is down, or for a job that is from
        another run, cancelled, held, or evicted and not requeued. So each job it does not report is checked in squeue.
        """
        async for _ in self.plugin_check(active):
            pass
        self._cap_poll_interval()
        waiting = [info for info in active if info.external_jobid not in self.reported]
        queue = self._queue() if waiting else None
        for info in waiting:
            is_elsewhere = any(info.job.resources.get(key) for key in _OTHER_CLUSTER)
            if queue is not None and not is_elsewhere:
                self._check_in_queue(info, queue.get(info.external_jobid))
            if info.external_jobid not in self.reported:
                yield info

    def _cap_poll_interval(self) -> None:
        """Cap the plugin's polling interval, which grows by 10 s per check and can double a short job's time."""
        shortest = self.executor.workflow.executor_settings.init_seconds_before_status_checks
        longest = max(shortest, _POLL_INTERVAL_PER_AGE * (time.monotonic() - self.last_submitted))
        self.executor.next_seconds_between_status_checks = min(
            self.executor.next_seconds_between_status_checks, longest
        )

    def _check_in_queue(self, info: Any, queued: slurm.QueuedJob | None) -> None:
        """Report the job if it has ended or left the queue, and handle it if it is held or stuck."""
        number, rule = info.external_jobid, info.job.name
        if queued and queued.is_held_by_slurm:
            self._replace_held(info, queued.reason)
        elif queued and queued.is_stuck and not (queued.reason == "Dependency" and rule in self.groups):
            advice = f" To let it run: scontrol release {number}" if "Held" in queued.reason else ""
            self._warn_periodically(f"Slurm job {number} of {rule} cannot start: {queued.reason}.{advice}")
        elif queued is None or queued.state in slurm.ENDED:
            state = queued.state if queued else slurm.recorded_state(number)
            if state == "COMPLETED" or (state not in slurm.ENDED and all(map(os.path.exists, info.job.output))):
                self.succeeded(info)
            else:
                self.failed(
                    info, f"Slurm job {number} has ended as {state if state in slurm.ENDED else 'unfinished'}. "
                )

    def _replace_held(self, info: Any, reason: str) -> None:
        """Cancel and resubmit a held job. If it saved no progress this uses a retry, as it may be held again."""
        number = info.external_jobid
        with suppress(slurm.SlurmError):  # the next round tries again
            slurm.cancel(number)
            self.reported.add(number)
            if self._has_progressed(info.job):
                self._submit_again(info.job, f"Slurm has held job {number} ({reason}).")
            else:
                self.plugin_failed(info, f"Slurm has held job {number} ({reason}), so it was cancelled. ")

    def _has_progressed(self, job: Any) -> bool:
        if (folder := self.training.get(job.name)) is None:
            return False
        atomic.refresh_listing(folder.path)
        return (folder.record().step or 0) > self.steps[job.name]

    def _submit_again(self, job: Any, reason: str) -> None:
        """Resubmit the job without using up a retry."""
        job.rule.restart_times += 1
        log.info("%s Submitting %s again.", reason, job.name)
        self.scheduler.error_callback(job)

    def _group_of(self, job: Any, number: str) -> JobGroup | None:
        """The group that the Slurm job belongs to, which an earlier run with other resources may have opened."""
        folder = self.training.get(job.name)
        earlier = JobGroup.of(self.store, folder.fingerprint) if folder else None
        return earlier if earlier and number in earlier.numbers() else self.groups.get(job.name)

    def _goes_on_in_group(self, info: Any, group: JobGroup, queue: dict[str, slurm.QueuedJob]) -> bool:
        """Report success if the stage is finished, or follow another of its jobs. Return False if there is none."""
        folder = self.training.get(info.job.name)
        if "CANCELLED" in group.states_of_launch(queue).values():
            group.close(queue)
        elif others := [number for number in group.queued(queue) if number not in self.reported]:
            slurm_log = info.aux["slurm_logfile"]
            info.external_jobid = others[0]
            info.aux = {"slurm_logfile": slurm_log and slurm_log.with_name(f"{others[0]}.log")}
            return True
        if folder and folder.restore_result_names():
            self.succeeded(info)
            return True
        return False

    def _state_of_group(self, job: Any, group: JobGroup, queue: dict[str, slurm.QueuedJob]) -> str | None:
        """How the jobs of the last launch have ended. The job that Snakemake follows may only have been waiting."""
        states = group.states_of_launch(queue).values()
        has_failed = job.name in self.training and self.training[job.name].record().state == "failed"
        if has_failed and states:
            return "FAILED"
        return next((state for state in ("CANCELLED", *slurm.EVICTED, "TIMEOUT") if state in states), None)

    def succeeded(self, info: Any) -> None:
        self.reported.add(info.external_jobid)
        self.plugin_succeeded(info)

    def failed(self, info: Any, msg: str | None = None, **details: Any) -> None:
        """Decide whether a job that ended unfinished is submitted again, and whether that uses up a retry."""
        job, number = info.job, info.external_jobid
        self.reported.add(number)
        if number is None or job.is_group():
            self.plugin_failed(info, msg, **details)
            return
        state, progressed, out_of_time = None, False, False
        with suppress(StagewiseError):
            queue = self._wait_for_queue()
            state = _state(number, queue)
            if group := self._group_of(job, number):
                if self._goes_on_in_group(info, group, queue):
                    return
                state = self._state_of_group(job, group, queue) or state
                msg = f"The stage's Slurm jobs have ended as {state}. "
            progressed = self._has_progressed(job)
            if folder := self.training.get(job.name):
                record = folder.record()
                out_of_time = record.state == "interrupted" and record.out_of_time
                if record.diverged and state == "FAILED":
                    log.info("%s has diverged, so its variant comes last. %s", job.name, record.diverged.error)
                    self.scheduler.error_callback(job)
                    return
        cancelled = state == "CANCELLED" or "'CANCELLED'" in (msg or "")
        timed_out = state == "TIMEOUT" or "'TIMEOUT'" in (msg or "")
        is_evicted = state in slurm.EVICTED or slurm.was_preempted(number)
        if cancelled and not is_evicted:
            job.rule.restart_times = 0
            log.info("Slurm job %s was cancelled, so %s is not submitted again.", number, job.name)
        elif is_evicted or (progressed and (timed_out or out_of_time)):
            self._submit_again(job, f"Slurm job {number} was evicted or ran out of time, and was not requeued.")
            return
        elif timed_out:
            log.error("%s reached its time limit with no progress saved. Raise resources.runtime.", job.name)
        self.plugin_failed(info, msg, **details)
        if not cancelled:
            _show_log(job, info.aux.get("slurm_logfile"))


def _state(number: str, queue: dict[str, slurm.QueuedJob]) -> str | None:
    return queue[number].state if number in queue else slurm.recorded_state(number)


def _show_log(job: Any, slurm_log: Path | None) -> None:
    """Show the end of the rule's log, or of Slurm's log if the rule's is missing or empty."""
    for path in filter(None, [*job.log, slurm_log]):
        with suppress(OSError), Path(path).open(errors="replace") as file:
            if lines := deque(file, _LOG_LINES):
                log.info("%s ends with:\n%s", path, "".join(lines))
                return
