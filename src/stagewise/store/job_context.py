"""The context that is passed to a job's function."""

from dataclasses import dataclass
from pathlib import Path

from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.store.folders import StageFolder, Store


@dataclass(frozen=True)
class JobContext:
    """One job of one stage, as it runs."""

    store: Store
    stage: Stage
    output: Path  # the file or folder that the job is to write
    argument: str = ""  # tells a stage's jobs of one kind apart, such as a split's name
    plan_file: Path | None = None  # for a job that starts processes of its own
    threads: int = 1
    slurm_job: str | None = None  # its id, if it is a Slurm job of its own
    rank: int | None = None  # if this is one of several processes that evaluate a sharded model

    @property
    def folder(self) -> StageFolder:
        return self.store.folder(self.stage.fingerprint)


@dataclass(frozen=True)
class TaskContext:
    """One job of one task, as it runs."""

    store: Store
    task: Task
    output: Path
    argument: str = ""

    @property
    def folder(self) -> StageFolder:
        return self.store.folder(self.task.fingerprint)
