"""The Slurm jobs that train one stage together, as files that all of them and Snakemake can see.

Each file has one writer: the job that submits another writes its request, a running job its own state, and the leading
job the launch. A job counts as running for as long as it holds its lock.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, ConfigDict

from stagewise.runtime import slurm
from stagewise.store import atomic, locks
from stagewise.store.folders import Store

_FOLDER = "job-groups"
_SECONDS_TO_COMPLETE = 30


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Template(_Stored):
    """How Snakemake has submitted the group's first job."""

    options: list[str]  # of sbatch
    name: str
    plan: str


class Request(_Stored):
    """A job that has been submitted."""

    number: str
    size: int  # in nodes
    submitted: float
    excluded: list[str] = []  # the nodes that the stage had then
    after: list[str] = []  # if it is the standby job, those whose end it waits for


class Allocation(_Stored):
    """A job that has started."""

    number: str
    nodes: list[str]  # first the one that runs its script
    deadline: float | None
    finished_launch: int = 0  # the last that it took part in, and how that ended:
    error: str | None = None
    interrupted: bool = False
    out_of_time: bool = False


class Launch(_Stored):
    """One start of the stage's processes. The first job has rank 0."""

    number: int
    jobs: list[str]
    sizes: list[int]
    environment: dict[str, str]  # with the key to rank 0's store
    first_step: int
    is_stopping: bool = False


Stored = TypeVar("Stored", bound=_Stored)


def sized(nodes: int) -> list[str]:
    """The last options of each job of a group. It is not requeued, as the standby job takes its place."""
    return [f"--nodes={nodes}", f"--ntasks={nodes}", "--no-requeue"]


@dataclass(frozen=True)
class JobGroup:
    """It is open from Snakemake's submission until the stage ends, fails or is cancelled."""

    path: Path

    @classmethod
    def of(cls, store: Store, fingerprint: str) -> Self:
        return cls(store.path / _FOLDER / fingerprint)

    @classmethod
    def all_open(cls, store: Store) -> list[Self]:
        atomic.refresh_listing(store.path / _FOLDER)
        return [cls(file.parent) for file in (store.path / _FOLDER).glob("*/template")]

    def _read(self, kind: type[Stored], pattern: str) -> list[Stored]:
        atomic.refresh_listing(self.path)
        found = []
        for file in sorted(self.path.glob(pattern)):
            with suppress(FileNotFoundError):
                found.append(kind.model_validate_json(file.read_bytes()))
        return found

    def _write(self, name: str, stored: _Stored) -> None:
        with atomic.replacing(self.path / name) as temporary:
            temporary.touch(0o600 if isinstance(stored, Launch) else 0o666)
            temporary.write_text(stored.model_dump_json(), encoding="utf-8")

    def open(self, template: Template) -> None:
        """Start afresh. None of the group's jobs may be in the queue."""
        atomic.remove(self.path)
        self._write("template", template)

    def template(self) -> Template | None:
        """None if the group is closed."""
        return next(iter(self._read(Template, "template")), None)

    def close(self, queue: dict[str, slurm.QueuedJob], *, spare_running: bool = False) -> None:
        """Cancel the group's jobs. Those that are spared, or were only just submitted, see this and end."""
        spared = {one.number for one in self.running()} if spare_running else set()
        doomed = [number for number in self.queued(queue) if number not in spared]
        (self.path / "template").unlink(missing_ok=True)
        with suppress(slurm.SlurmError):
            slurm.cancel(*doomed)

    def requests(self) -> list[Request]:
        return self._read(Request, "[0-9]*.request")

    def add_request(self, request: Request) -> None:
        self._write(f"{request.number}.request", request)

    def withdraw(self, number: str) -> None:
        self.mark_leaving(number)
        (self.path / f"{number}.request").unlink(missing_ok=True)

    def waiting(self) -> list[Request]:
        """The requests whose jobs have not started, as far as the files show."""
        started = {one.number for one in self.allocations()}
        return [request for request in self.requests() if request.number not in started]

    def allocations(self) -> list[Allocation]:
        return self._read(Allocation, "[0-9]*.allocation")

    def save_allocation(self, allocation: Allocation) -> None:
        self._write(f"{allocation.number}.allocation", allocation)

    def running(self) -> list[Allocation]:
        return [one for one in self.allocations() if locks.is_held(self.lock(one.number))]

    def staying(self) -> list[Allocation]:
        return [one for one in self.running() if not self.is_leaving(one.number)]

    def mark_leaving(self, number: str) -> None:
        """Slurm has given the job notice, or it is not needed any more."""
        (self.path / f"{number}.leaving").touch()

    def is_leaving(self, number: str) -> bool:
        return (self.path / f"{number}.leaving").exists()

    def forget(self, number: str) -> None:
        """Remove the files of a job that has ended."""
        for file in self.path.glob(f"{number}.*"):
            file.unlink(missing_ok=True)

    def lock(self, number: str) -> Path:
        return self.path / f"{number}.script"

    def step_lock(self, number: str) -> Path:
        """Held on the job's first node while its training processes run. They outlive a script that Slurm kills."""
        return self.path / f"{number}.step"

    @property
    def leader_lock(self) -> Path:
        return self.path / "leader"

    def launch(self) -> Launch | None:
        return next(iter(self._read(Launch, "launch")), None)

    def save_launch(self, launch: Launch) -> None:
        self._write("launch", launch)

    def ended_jobs(self, launch: Launch) -> list[str]:
        """The jobs whose training processes of this launch have ended, or will never start."""
        to_report = {one.number for one in self.running() if one.finished_launch < launch.number}
        return [job for job in launch.jobs if job not in to_report and not locks.is_held(self.step_lock(job))]

    def numbers(self) -> set[str]:
        return {one.number for one in self.requests()} | {one.number for one in self.allocations()}

    def queued(self, queue: dict[str, slurm.QueuedJob]) -> list[str]:
        """The open group's jobs that run, and then those that wait."""
        template = self.template()
        ours = [number for number in self.numbers() & queue.keys() if template and queue[number].name == template.name]
        alive = (number for number in ours if queue[number].state not in (*slurm.ENDED, "COMPLETING"))
        return sorted(alive, key=lambda number: (queue[number].state != "RUNNING", int(number)))

    def states_of_launch(self, queue: dict[str, slurm.QueuedJob]) -> dict[str, str | None]:
        """The Slurm state of each job of the last launch. That of a job which is completing is waited for."""
        launch, give_up_at = self.launch(), time.monotonic() + _SECONDS_TO_COMPLETE
        states = {}
        for job in launch.jobs if launch else ():
            state = queue[job].state if job in queue else slurm.recorded_state(job)
            while state == "COMPLETING" and time.monotonic() < give_up_at:
                if (state := slurm.recorded_state(job)) not in slurm.ENDED:
                    time.sleep(2)
                    state = getattr(slurm.queue().get(job), "state", None)
            states[job] = state
        return states
