"""One Slurm job of a group. It starts the ranks on its own nodes, for each launch that names it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from stagewise.launch import commands
from stagewise.launch.processes import ChildProcesses, Outcome, real_causes_first
from stagewise.launch.signals import on_stop_signal
from stagewise.launch.training_job import deadline_of, rank_environment
from stagewise.runtime import slurm
from stagewise.store import locks
from stagewise.store.job_context import JobContext
from stagewise.store.job_groups import Allocation, JobGroup, Launch, Request, sized
from stagewise.training.control import interruptions

POLL_SECONDS = 0.25
_NICE = 100  # so that growth comes after the user's other jobs


class Member:
    """Use it within `joined`. A further job runs `command` with its id at the end, and each rank runs `program`."""

    def __init__(self, job: JobContext, command: Sequence[str], program: str = commands.WORKER) -> None:
        assert job.slurm_job is not None
        self.job = job
        self.number = job.slurm_job
        self.command = command
        self.program = program
        self.group = JobGroup.of(job.store, job.stage.fingerprint)
        names = commands.nodes_of_job(self.number)
        self.allocation = Allocation(number=self.number, nodes=names, deadline=deadline_of(self.number))

    @contextmanager
    def joined(self) -> Iterator[None]:
        leave = partial(self.group.mark_leaving, self.number)
        with locks.hold(self.group.lock(self.number), lambda holder: None), on_stop_signal(leave):
            self.group.save_allocation(self.allocation)
            yield

    @property
    def must_leave(self) -> bool:
        return self.group.template() is None or self.group.is_leaving(self.number)

    def follow(self, write: Callable[[str], None]) -> None:
        """Take part in the leader's launch, if that is new and names this job. Otherwise wait a moment."""
        launch = self.group.launch()
        if not (launch and self.number in launch.jobs and launch.number > self.allocation.finished_launch):
            time.sleep(POLL_SECONDS)
        elif launch.is_stopping:
            self._report(launch, Outcome(interrupted=True))
        else:
            self._take_part(launch, write, lambda: False)

    def lead(
        self, jobs: Sequence[Allocation], write: Callable[[str], None], should_stop: Callable[[], bool] = lambda: False
    ) -> Outcome:
        """Launch the ranks of these jobs, this one first, and return once all have ended."""
        group, earlier = self.group, self.group.launch()
        deadlines = [job.deadline for job in jobs if job.deadline]
        with commands.reserved_port() as port:
            environment = {**rank_environment(self.job, port), **commands.as_first_node()}
            launch = Launch(
                number=earlier.number + 1 if earlier else 1,
                jobs=[job.number for job in jobs],
                sizes=[len(job.nodes) for job in jobs],
                environment=environment | ({interruptions.VARIABLE: str(min(deadlines))} if deadlines else {}),
                first_step=self.job.folder.record().step or 0,
            )
            group.save_launch(launch)
            was_asked = self._take_part(launch, write, should_stop).was_asked_to_stop
            self.wait_for_end_of_launch()
        ends = [one for one in group.allocations() if one.finished_launch == launch.number]
        return Outcome(
            interrupted=any(one.interrupted for one in ends),
            error=next(iter(real_causes_first(one.error for one in ends if one.error)), None),
            out_of_time=any(one.out_of_time for one in ends),
            was_asked_to_stop=was_asked,
        )

    def wait_for_end_of_launch(self) -> None:
        if launch := self.group.launch():
            if self.number in launch.jobs and self.allocation.finished_launch < launch.number:
                self._report(launch, Outcome(interrupted=True))  # its leader was gone before this job saw it
            while len(self.group.ended_jobs(launch)) < len(launch.jobs):
                time.sleep(POLL_SECONDS)
            self.group.save_launch(launch.model_copy(update={"environment": {}, "is_stopping": True}))

    def _take_part(self, launch: Launch, write: Callable[[str], None], should_stop: Callable[[], bool]) -> Outcome:
        job, group, before = self.job, self.group, sum(launch.sizes[: launch.jobs.index(self.number)])
        options = [f"--job={self.number}", f"--place={before}", f"--place={sum(launch.sizes)}"]
        arguments = [str(job.plan_file), job.stage.key]
        srun = commands.on_each_node(
            self.allocation.nodes, arguments, job.threads, launch.environment, self.program, options
        )
        processes, abort_at = ChildProcesses.start([srun], (), write), math.inf

        def watch() -> None:
            nonlocal abort_at
            time.sleep(POLL_SECONDS)
            if not processes.was_asked_to_stop:
                if should_stop():
                    group.save_launch(launch.model_copy(update={"is_stopping": True}))
                is_whole = {one.number for one in group.staying()}.issuperset(launch.jobs)
                if group.launch() != launch or group.template() is None or not is_whole:
                    processes.ask_to_stop()
            if group.ended_jobs(launch):  # without those ranks, the others may hang
                abort_at = min(abort_at, time.monotonic() + 2 * commands.GRACE_SECONDS)
            if time.monotonic() > abort_at:
                processes.abort()

        outcome = processes.wait(watch)
        self._report(launch, outcome)
        return outcome

    def _report(self, launch: Launch, outcome: Outcome) -> None:
        end = {"error": outcome.error, "interrupted": outcome.interrupted, "out_of_time": outcome.out_of_time}
        self.allocation = self.allocation.model_copy(update={"finished_launch": launch.number, **end})
        self.group.save_allocation(self.allocation)

    def request_growth(self, size: int, held: Sequence[Allocation]) -> None:
        """Ask for so many more nodes. Raises SlurmError."""
        self._submit(size, excluded=sorted({name for job in held for name in job.nodes}), after=[])

    def request_standby(self, after: Sequence[str]) -> None:
        """Queue a job of the smallest size that can start once all these have ended. Raises SlurmError."""
        self._submit(self.job.stage.settings.node_counts[0], excluded=[], after=list(after))

    def _submit(self, size: int, excluded: list[str], after: list[str]) -> None:
        if (template := self.group.template()) is None:
            return
        # Of two values for one option, sbatch takes the last.
        first, last = ([], [f"--dependency=afterany:{':'.join(after)}"]) if after else ([f"--nice={_NICE}"], [])
        options = [*first, *template.options, *sized(size), *_excluding(template.options, excluded), *last]
        number = slurm.submit(options, self.command)
        self.group.add_request(Request(number=number, size=size, submitted=time.time(), excluded=excluded, after=after))


def _excluding(options: Sequence[str], names: Sequence[str]) -> list[str]:
    """The option that excludes these nodes too, as sbatch takes only the last one."""
    pairs = zip(options, [*options[1:], ""], strict=True)
    given = [value if option in ("-x", "--exclude") else option.partition("--exclude=")[2] for option, value in pairs]
    return [f"--exclude={','.join(filter(None, [*given, *names]))}"] if names else []
