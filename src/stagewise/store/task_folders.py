"""Where the files of a task lie, and whether they count."""

import os
from dataclasses import dataclass
from pathlib import Path

from stagewise.plan.results import UsedResult
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import FILES, OUT, Task
from stagewise.store.folders import StageFolder, Store


@dataclass(frozen=True)
class TaskFolder:
    """A task has a record, a lock and logs like a stage. These are the files that only a task has."""

    folder: StageFolder

    @property
    def out(self) -> Path:
        return self.folder.path / OUT

    @property
    def files(self) -> Path:
        return self.folder.path / FILES

    @property
    def marker(self) -> Path:
        """The output of the task's rule. Its files cannot be that, as Snakemake would remove them."""
        return self.folder.path / "task.json"

    def is_whole(self) -> bool:
        """Whether the task has succeeded, and its files are still there."""
        record = self.folder.record()
        if record.state != "done" or record.task is None or not self.files.is_dir():
            return False
        return all(os.path.lexists(self.files / name) for name in record.task.files)

    def metrics(self) -> dict[str, float | None]:
        record = self.folder.record()
        return record.task.metrics if record.task and record.state == "done" else {}


def is_finished(store: Store, result: Stage | Task) -> bool:
    folder = store.folder(result.fingerprint)
    return TaskFolder(folder).is_whole() if isinstance(result, Task) else bool(folder.final_checkpoint())


def output_behind(store: Store, used: UsedResult) -> Path:
    """The rule's output that shows that the folder of a `${result:...}` is ready."""
    folder = store.folder(used.fingerprint)
    return TaskFolder(folder).marker if used.is_task else folder.model
