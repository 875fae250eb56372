"""The job that holds its group's lock. It records the stage's attempts, and asks Slurm for nodes or gives them back."""

import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stagewise import secret_values
from stagewise.launch.elastic import sizing
from stagewise.launch.elastic.member import POLL_SECONDS, Member
from stagewise.launch.elastic.sharing import Sharing
from stagewise.launch.elastic.sizing import History, size_of
from stagewise.launch.processes import Outcome
from stagewise.launch.training_job import attempt, exit_status, log_writer
from stagewise.runtime import slurm
from stagewise.store import locks
from stagewise.store.attempts import attempts_at
from stagewise.store.job_context import JobContext
from stagewise.store.job_groups import Allocation
from stagewise.terminal import ERROR
from stagewise.training.control.interruptions import INTERRUPTED

log = logging.getLogger(__name__)

_SECONDS_TO_ARRIVE = 5  # for a job whose nodes are free. Waiting that long saves a pause for each count on the way.
_SECONDS_BETWEEN_DECISIONS = 1
_PAUSES_BEFORE_LIMIT = 4  # at one job's time limit, the jobs with less time than this go too


def train_in_group(job: JobContext) -> int:
    """Take part in the stage's training until it ends or this job must leave. Return the job's exit status."""
    script = [sys.executable, "-P", "-u", sys.argv[0], "--kind=train", str(job.plan_file), job.stage.key]
    member = Member(job, [*script, f"--threads={job.threads}", "--slurm-job"])

    def write(line: str) -> None:
        with suppress(OSError), job.folder.train_log.open("a", encoding="utf-8") as file:
            file.write(secret_values.hide(line))

    with member.joined():
        while not member.must_leave:
            with suppress(locks.Taken), locks.hold_if_free(member.group.leader_lock):
                return Leader(member).run()
            member.follow(write)
    return 0 if job.folder.restore_result_names() else INTERRUPTED


class Leader:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.group = member.group
        self.job = member.job
        self.counts = member.job.stage.settings.node_counts
        self.sharing = Sharing(member)
        self.jobs: list[Allocation] = []  # of the launch
        self.can_submit = True  # in this launch
        self.decided_at = 0.0
        self.releases: list[str] = []  # the jobs that go to another stage after this launch

    def run(self) -> int:
        """Launch again after each change of size. If this job leaves, another takes the lock."""
        try:
            while not self.member.must_leave:
                self.member.wait_for_end_of_launch()
                if self._was_stopped_for_good():
                    return self._close(INTERRUPTED)
                if not self._choose_jobs():
                    break
                outcome = attempt(self.job.folder, self.job.stage, self._launch)
                for number in [*self.releases, *(self._near_limit() if outcome.out_of_time else ())]:
                    self.group.mark_leaving(number)
                if not (outcome.interrupted and (outcome.was_asked_to_stop or outcome.out_of_time)):
                    return self._close(exit_status(self.job, outcome))
        except Exception:  # or the standby job would fail in the same way, and so would the next
            self._close(1)
            raise
        return INTERRUPTED

    def _queue(self) -> dict[str, slurm.QueuedJob] | None:
        try:
            return slurm.queue()
        except slurm.SlurmError as error:
            log.warning("%s", error)
            return None

    def _close(self, status: int) -> int:
        self.group.close(self._queue() or {}, spare_running=True)
        return status

    def _was_stopped_for_good(self) -> bool:
        """Whether a job of the last launch was cancelled, or broke down before any progress. Forgets the ended jobs."""
        group, launch = self.group, self.group.launch()
        if launch is None or (queue := self._queue()) is None:
            return False
        has_progressed = (self.job.folder.record().step or 0) > launch.first_step
        with suppress(slurm.SlurmError):
            for number, state in group.states_of_launch(queue).items():
                has_crashed = state in ("FAILED", "OUT_OF_MEMORY") and not group.is_leaving(number)
                if state == "CANCELLED" or (not has_progressed and (has_crashed or state == "TIMEOUT")):
                    log.info("Slurm job %s has ended as %s, so the stage's other jobs end too.", number, state)
                    return True
        for number in group.numbers() - {*group.queued(queue), *launch.jobs, *(one.number for one in group.running())}:
            group.forget(number)
        return False

    def _available(self) -> list[Allocation]:
        """The jobs that could train: this one, and then those with the most time left."""
        own = self.member.number
        return sorted(self.group.staying(), key=lambda one: (one.number != own, -(one.deadline or math.inf)))

    def _choose_jobs(self) -> bool:
        """Choose the next launch's jobs, and release the others. Return whether this one is among them."""
        self.can_submit, self.releases, self.jobs = True, [], []
        while self._awaits_more(sizing.largest_usable(self._available(), self.counts)) and not self.member.must_leave:
            time.sleep(POLL_SECONDS)
        available = self._available()
        self.jobs = sizing.largest_usable(available, self.counts)
        for job in available:
            if job not in self.jobs:
                self.group.mark_leaving(job.number)
        if self.member.must_leave:
            return False
        self._renew_standby()
        return True

    def _renew_standby(self) -> None:
        numbers = [job.number for job in self.jobs]
        earlier = [request for request in self.group.waiting() if request.after]
        if not any(request.after == numbers for request in earlier):
            try:
                self.member.request_standby(numbers)
            except slurm.SlurmError as error:
                log.warning("%s. If these jobs end, the stage goes on only while Snakemake runs.", error)
            else:
                self._withdraw([request.number for request in earlier])

    def _withdraw(self, numbers: list[str]) -> None:
        for number in numbers:
            self.group.withdraw(number)
        with suppress(slurm.SlurmError):  # a job that starts anyway leaves at once
            slurm.cancel(*numbers)

    def _history(self) -> History:
        return History(attempts_at(self.job.folder))

    def _growth_pays(self, jobs: list[Allocation], larger: int) -> bool:
        """Whether to grow from the launch that is under way, or between launches from `jobs`."""
        deadline = min(job.deadline or math.inf for job in jobs)
        return self._history().growth_pays(size_of(self.jobs or jobs), larger, now=time.time(), deadline=deadline)

    def _awaits_more(self, held: list[Allocation]) -> bool:
        """Keep one request for the next count in the queue, if that pays. Return whether it may start any moment."""
        larger = sizing.next_count(size_of(held), self.counts) if held else None
        names = sorted({name for job in held for name in job.nodes})
        waiting = [request for request in self.group.waiting() if not request.after and request.excluded]
        fitting = [one for one in waiting if size_of(held) + one.size == larger and one.excluded == names]
        self._withdraw([request.number for request in waiting if held and request not in fitting])
        if fitting or not (larger and self.can_submit and self._growth_pays(held, larger)) or self.sharing.holds_back():
            return any(time.time() - request.submitted < _SECONDS_TO_ARRIVE for request in fitting)
        try:
            self.member.request_growth(larger - size_of(held), held)
        except slurm.SlurmError as error:
            log.warning("The stage cannot ask for more nodes. %s", error)
            self.can_submit = False
        return self.can_submit

    def _launch(self, lock: locks.Descriptors) -> Outcome:
        stage, numbers = self.job.stage.on_nodes(size_of(self.jobs)), [job.number for job in self.jobs]
        with log_writer(self.job.folder, stage) as write:
            write(f"[{stage.key}] On {size_of(self.jobs)} node(s), in Slurm job(s) {', '.join(numbers)}.\n")
            outcome = self.member.lead(self.jobs, write, partial(self._should_resize, write))
            has_lost_job = not {job.number for job in self.group.staying()}.issuperset(numbers)
            if outcome.error and not has_lost_job and (queue := self._queue()):  # a node may just have failed
                has_lost_job = not set(self.group.queued(queue)).issuperset(numbers)
            if has_lost_job or outcome.was_asked_to_stop:  # a real error comes again in the next launch
                return Outcome(interrupted=True, out_of_time=outcome.out_of_time, was_asked_to_stop=True)
            if outcome.error and outcome.error not in self.job.folder.log("train").read_text(errors="replace"):
                write(f"[{stage.key}] {ERROR}{outcome.error}\n")
        return Outcome(error=outcome.error) if outcome.error else outcome

    def _should_resize(self, write: Callable[[str], None]) -> bool:
        """Called while the stage trains."""
        if time.monotonic() - self.decided_at < _SECONDS_BETWEEN_DECISIONS:
            return False
        self.decided_at, key = time.monotonic(), self.job.stage.key
        numbers = [job.number for job in self.jobs]
        arrived = [job for job in self._available() if job.number not in numbers]
        best = sizing.largest_usable([*self.jobs, *arrived], self.counts)
        if size_of(best) > size_of(self.jobs) and self._growth_pays(best, size_of(best)):
            if self._awaits_more(best):
                return False
            write(f"[{key}] Growing to {size_of(best)} nodes.\n")
            return True
        for job in arrived:
            self.group.mark_leaving(job.number)
        if (kept := self.sharing.jobs_to_keep(self.jobs, self._history().pause)) is not None:
            self.releases = [job.number for job in self.jobs if job not in kept]
            write(f"[{key}] Shrinking to {size_of(kept)} node(s), as another stage waits for nodes.\n")
            return True
        self._awaits_more(self.jobs)
        return False

    def _near_limit(self) -> list[str]:
        deadlines = {job.number: job.deadline for job in self.jobs if job.deadline}
        latest = min(deadlines.values()) + _PAUSES_BEFORE_LIMIT * self._history().pause
        return [number for number, deadline in deadlines.items() if deadline <= latest]
