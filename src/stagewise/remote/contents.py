"""Describes a local folder as a manifest. This decides what is sent: a file that is not named here stays.

Logs, the probe, what code writes to Hydra's folder and the predictions for the training split may show samples.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.checkpoints import checksums, retention
from stagewise.file_digests import cached_digests
from stagewise.jobs.kinds import pins_of
from stagewise.jobs.output_links import linked_outputs
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import FILES, Task
from stagewise.provenance.watching import can_be_input
from stagewise.remote.manifests import RESULT, Blob, Manifest, Progress, SentOutput
from stagewise.store.attempts import attempts_at
from stagewise.store.folders import PROBE, RECIPE, SYNTHETIC_PROBE, StageFolder, Store
from stagewise.store.metrics_table import hidden_copy
from stagewise.store.outputs import is_damaged, output_record
from stagewise.store.own_files import own_files
from stagewise.store.task_folders import TaskFolder, is_finished
from stagewise.store.validity import StoredVersion

OUTPUT_RECORDS = (".model.safetensors.record", "evaluations/*/.*.record", "outputs/*/.*.record")
_MOST_SIDE_FILES = 1000
_WITH_TRAINING_LABELS = "predictions-training.csv"


def outputs_used_by(store: Store, plans: Sequence[Plan], task: Task) -> dict[str, str]:
    """Return a digest of each evaluation and export of the task's stages, by <folder>/<file>; empty for a missing one.

    The task's fingerprint names their versions only by a suffix, which may mean other code on another machine.
    """
    found = {}
    for used in (one for one in task.uses if not one.is_task):
        stages = [
            one for plan in plans for one in plan.trained if (one.key, one.fingerprint) == (used.key, used.fingerprint)
        ]
        for stage in stages[:1]:
            for output in linked_outputs(store.folder(stage.fingerprint), stage):
                record = output_record(output) if output.exists() else None
                found[f"{used.fingerprint}/{output.name}"] = digest(record.files) if record else ""
    return found


def needs_history(stage: Stage) -> bool:
    """Whether the stage may go back to an earlier checkpoint, or keeps its best ones."""
    return bool(stage.settings.recovery or stage.settings.select == "best" or stage.settings.checkpoint.keep_best)


def local_progress(store: Store, result: Stage | Task) -> Progress:
    """How far the result has come here. A placeholder has not begun."""
    folder = store.folder(result.fingerprint)
    if folder.placeholder_mark.exists():
        return Progress(is_done=False)
    if is_finished(store, result):
        return Progress(is_done=True)
    record, step = folder.record(), max(retention.saved_steps(folder.checkpoints), default=-1)
    return Progress(False, len(record.rollbacks) if step >= 0 or record.diverged else 0, step, bool(record.diverged))


class Contents:
    """What a folder has to send, and where each file is. Raises OSError if a file goes while it is read."""

    def __init__(self, folder: StageFolder, result: Stage | Task, outbox: Path) -> None:
        """An unfinished stage's files are linked into `outbox`, so that they outlast retention."""
        self.folder = folder
        self.result = result
        self.outbox = outbox
        self.paths: dict[str, Path] = {}
        self.blobs: dict[str, Blob] = {}
        self.fields: dict[str, Any] = {}
        self.is_done = folder.record().state == "done"

    def manifest(self, store_id: str, plan: Plan) -> Manifest:
        folder = self.folder
        if isinstance(self.result, Task):
            self._add_task(self.result)
            self.fields["outputs_read"] = self._outputs_read(plan, self.result)
        else:
            self._add_stage(self.result)
        if self.is_done and (folder.path / RECIPE).exists():
            self._add_small(RECIPE, folder.path / RECIPE)
        record = folder.record()  # after the checkpoints, as it is written before each
        if (record.state == "done") != self.is_done:
            raise FileNotFoundError
        if record.task and self.fields.get("withholds_files"):  # their names may tell as much
            record = record.model_copy(update={"task": record.task.model_copy(update={"files": []})})
        state = "done" if self.is_done else "failed" if record.diverged else "interrupted"
        return Manifest(
            folder=folder.fingerprint,
            store_id=store_id,
            run=plan.name,
            record=record.model_copy(update={"state": state, "error": None, "slurm_job": None, "out_of_time": False}),
            config=folder.config.read_text(encoding="utf-8") if folder.config.exists() else "",
            kept=StoredVersion.in_folder(folder).decisions(),
            attempts=attempts_at(folder),
            pins=pins_of(folder.store, self.result),
            files=self.blobs,
            **self.fields,
        )

    def checkpoints_except(self, stored: Iterable[Blob]) -> list[Path]:
        """The checkpoints, as files or folders, that are not among those blobs."""
        known = {blob.checksum for blob in stored}
        paths = [
            self.paths[name] for name, blob in self.blobs.items() if blob.has_trailer and blob.checksum not in known
        ]
        return [path.parent if path.name == checksums.LISTING else path for path in paths]

    def _pinned(self, name: str, path: Path) -> Path:
        if not self.is_done:
            (link := self.outbox / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # a file system without hard links
                link.hardlink_to(path)
                path = link
        self.paths[name] = path
        return path

    def _add(self, name: str, path: Path, checksum: str, **flags: Any) -> None:
        self.blobs[name] = Blob(size=self._pinned(name, path).stat().st_size, checksum=checksum, **flags)

    def _add_small(self, name: str, path: Path) -> None:
        """The file may still grow, as metrics.csv does."""
        with self._pinned(name, path).open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
            self.blobs[name] = Blob(size=file.tell(), checksum=checksum)

    def _add_checkpoint(self, name: str, path: Path) -> None:
        trailer = checksums.read_trailer(path)
        if path.is_dir():
            for inner, checksum in checksums.digests_in(path).items():
                self._add(f"{name}/{inner}", path / inner, checksum, is_milestone=trailer.keep)
            name, path = f"{name}/{checksums.LISTING}", path / checksums.LISTING
        self._add(name, path, trailer.checksum, has_trailer=True, is_milestone=trailer.keep)

    def _add_stage(self, stage: Stage) -> None:
        folder = self.folder
        for path in self._checkpoints(stage):
            self._add_checkpoint(f"checkpoints/{path.name}", path)
        if self.blobs and folder.frozen_weights.exists():
            self._add_checkpoint(folder.frozen_weights.name, folder.frozen_weights)
        metrics = hidden_copy(folder.metrics) if hidden_copy(folder.metrics).exists() else folder.metrics
        small = {folder.metrics.name: metrics, PROBE: folder.path / SYNTHETIC_PROBE}
        small |= {file.name: file for file in (folder.blocks, folder.load_reports)}
        small |= {f"checks/{file.name}": file for file in map(folder.trace_at, folder.traced_steps())}
        for name, path in small.items():
            if path.exists():
                self._add_small(name, path)
        if final := folder.final_checkpoint():
            self._add_checkpoint(RESULT, final)
            self.fields["outputs"] = dict(self._outputs())

    def _checkpoints(self, stage: Stage) -> list[Path]:
        """The newest and those that retention keeps for a reason. A finished stage's result has its own name."""
        record, found = self.folder.record(), retention.trailers(self.folder.checkpoints)
        by_step = {
            trailer.step: path for path, trailer in found.items() if path == self.folder.checkpoint_at(trailer.step)
        }
        steps = {*record.kept, *sorted(by_step)[-1:], *(trailer.step for trailer in found.values() if trailer.keep)}
        if needs_history(stage) and not self.is_done:
            steps = set(by_step)
        return [path for step, path in by_step.items() if step in steps and not (self.is_done and step == record.step)]

    def _outputs(self) -> Iterator[tuple[str, SentOutput]]:
        folder = self.folder
        for file in (file for pattern in OUTPUT_RECORDS for file in sorted(folder.path.glob(pattern))):
            output = file.with_name(file.name[1:].removesuffix(".record"))
            record = output_record(output)
            if not (record and record.files) or output.name == _WITH_TRAINING_LABELS or is_damaged(output):
                continue
            for name, checksum in record.files.items():
                self._add((output.parent / name).relative_to(folder.path).as_posix(), output.parent / name, checksum)
            if output == folder.model and folder.conversion_stamp.exists():
                self._add_small(folder.conversion_stamp.name, folder.conversion_stamp)
            sent = SentOutput(record=record, kept=StoredVersion.of_output(output).decisions())
            yield output.relative_to(folder.path).as_posix(), sent

    def _outputs_read(self, plan: Plan, task: Task) -> dict[str, str]:
        """Those that the task names, or that its record shows it to have read."""
        named = {f"{used.fingerprint}/{used.file}" for used in task.uses}
        read = {condition.rpartition("/")[2] for condition in self.folder.made_from.conditions}
        outputs = outputs_used_by(self.folder.store, [plan], task) if task.settings.push else {}
        return {name: one for name, one in outputs.items() if name in named or (one and name.partition("/")[2] in read)}

    def _add_task(self, task: Task) -> None:
        paths = TaskFolder(self.folder)
        root = paths.files.resolve()
        entries = sorted(root.rglob("*")) if task.settings.push else []
        targets = {path: Path(os.path.realpath(path)) for path in entries if path.is_symlink()}
        # A link to anything else, such as the data, would lead nowhere on another machine.
        if not task.settings.push or not all(root in target.parents for target in targets.values()):
            self.fields["withholds_files"] = True
            return
        written = own_files(self.folder.store, task.writer).left
        side_files = (path for path in written if Path(path).is_file() and can_be_input(path, str(Path.cwd())))
        self.fields["side_files"] = sorted(side_files)[:_MOST_SIDE_FILES]
        links = {path.relative_to(root).as_posix(): one.relative_to(root).as_posix() for path, one in targets.items()}
        record = self.folder.record().task
        names = json.loads(paths.listing.read_bytes()) if paths.listing.exists() or not record else record.files
        for name, checksum in cached_digests(root, names).items():
            if name not in links:
                self._add(f"{FILES}/{name}", root / name, checksum, is_executable=os.access(root / name, os.X_OK))
        empty = [path for path in entries if path not in targets and path.is_dir() and not any(path.iterdir())]
        self.fields.update(links=links, empty_folders=[path.relative_to(root).as_posix() for path in empty])
