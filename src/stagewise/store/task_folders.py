"""The paths of a task's files, and whether they are intact."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stagewise.errors import StagewiseError, how_to_continue
from stagewise.file_digests import cached_digests
from stagewise.plan.fingerprints import digest
from stagewise.plan.results import UsedResult
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import FILES, MARKER, OUT, Task
from stagewise.store import atomic
from stagewise.store.folders import StageFolder, Store
from stagewise.store.outputs import is_damaged

LISTED_FILES = 1000


@dataclass(frozen=True)
class TaskFolder:
    """A task has a record, a lock and logs like a stage. These are the files that only a task has."""

    folder: StageFolder

    def out(self, attempt: int) -> Path:
        """Return an attempt's output folder. Each has its own, so a leftover process cannot write into a later one."""
        return self.folder.path / (OUT if attempt == 1 else f"{OUT}-{attempt}")

    @property
    def listing(self) -> Path:
        """The JSON list of all its files. The record holds only the first LISTED_FILES."""
        return self.folder.path / ".files.json"

    @property
    def files(self) -> Path:
        return self.folder.path / FILES

    @property
    def marker(self) -> Path:
        """The output of the task's rule. It is not the task's files, because Snakemake would remove those."""
        return self.folder.path / MARKER

    def restore_link(self) -> None:
        """Recreate the `files` link if it is missing, as after a copy that dropped symlinks."""
        record = self.folder.record()
        if record.state == "done" and not os.path.lexists(self.files) and self.out(record.attempts).is_dir():
            atomic.symlink(self.files, self.out(record.attempts))

    def is_whole(self) -> bool:
        """Whether the task has succeeded and its files are unchanged. Files added since are ignored."""
        record = self.folder.record()
        with suppress(StagewiseError):  # the results may be read-only
            self.restore_link()
        if record.state != "done" or record.task is None or not self.files.is_dir():
            return False
        try:
            names = json.loads(self.listing.read_bytes()) if self.listing.exists() else record.task.files
            if len(names) == LISTED_FILES and not self.listing.exists():  # the checksum covers unlisted files too
                return all(os.path.lexists(self.files / name) for name in names)
            return digest(cached_digests(self.files, names)) == record.weights
        except (OSError, ValueError):
            return False

    def metrics(self) -> dict[str, float | None]:
        record = self.folder.record()
        return record.task.metrics if record.task and record.state == "done" else {}

    def write_marker(self) -> None:
        atomic.write_text(self.marker, json.dumps({"metrics": self.metrics()}, indent=2, ensure_ascii=False) + "\n")


def is_finished(store: Store, result: Stage | Task) -> bool:
    folder = store.folder(result.fingerprint)
    return TaskFolder(folder).is_whole() if isinstance(result, Task) else bool(folder.final_checkpoint())


def rule_output_of(store: Store, used: UsedResult) -> Path:
    """The rule's output that shows that the folder of a `${result:...}` is ready."""
    folder = store.folder(used.fingerprint)
    return TaskFolder(folder).marker if used.is_task else folder.model


def refuse_damaged_inputs(store: Store, uses: Iterable[UsedResult]) -> None:
    """Raise if a result that the job reads is damaged. A job may start long after the run has checked them."""
    for used in uses:
        folder = store.folder(used.fingerprint)
        is_finished_task = used.is_task and folder.record().state == "done"
        is_sound = TaskFolder(folder).is_whole() if is_finished_task else not is_damaged(folder.model)
        if not is_sound:
            raise StagewiseError(
                f'Files of "{used.key}" are damaged or missing. To recompute them, {how_to_continue()}.'
            )
