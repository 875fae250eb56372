"""The store's layout: the paths of each stage's files and of downloaded weights."""

from __future__ import annotations

import functools
import itertools
import json
import os
import shutil
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stagewise import secret_values
from stagewise.config.composing.run_values import HYDRA_FOLDER
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import EVALUATED, Split
from stagewise.file_digests import file_digest
from stagewise.plan.choices import Choice
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import EvaluationRequest, Stage
from stagewise.provenance.made_from import MadeFrom
from stagewise.provenance.watching import project_path
from stagewise.store import atomic
from stagewise.store.records import MADE_FROM_COPY, Record, record_in

FROZEN_WEIGHTS = "frozen.ckpt"
PROBE = "probe.pt"
SYNTHETIC_PROBE = "checks/synthetic-probe.pt"
"""The probe with made-up inputs, which a remote gets in its place."""
RECIPE = "recipe.zip"
PLACEHOLDER_MARK = ".on-remote"
CHECKED_STEPS = 2
"""How many steps after a save have a trace, which a resume is checked against."""
_RECORD_LOCK = threading.RLock()  # training and its background saves both update the record


@dataclass(frozen=True)
class Store:
    """All results under one root. Every path of a result comes from here."""

    root: Path = Path("results")

    @functools.cached_property
    def path(self) -> Path:
        """The directory that holds the results. Everything else under the root is a link into it."""
        return self.root / "_store"  # no run's name starts with an underscore

    @property
    def plans(self) -> Path:
        return self.path / "plans"

    @property
    def set_aside(self) -> Path:
        return self.path / "set-aside"

    @property
    def archives(self) -> Path:
        """The snapshots of runs, and the source of each result."""
        return self.path / "code"

    def folder(self, fingerprint: str) -> StageFolder:
        return StageFolder(self, fingerprint)

    def all_folders(self) -> list[StageFolder]:
        """Return the folder of every stage and task that has a record."""
        return [self.folder(record.parent.name) for record in sorted(self.path.glob("*/stage.json"))]

    def digests(self, fingerprints: Iterable[str]) -> dict[str, str]:
        """Return the digest of the weights or files of each of these results that is finished."""
        found = {fingerprint: self.folder(fingerprint).record().weights for fingerprint in fingerprints}
        return {fingerprint: weights for fingerprint, weights in found.items() if weights}

    def has_replaced(self, digests: Mapping[str, str]) -> bool:
        """Whether any of these results is finished and now has a different digest."""
        records = {fingerprint: self.folder(fingerprint).record() for fingerprint in digests}
        return any(record.state == "done" and record.weights != digests[name] for name, record in records.items())

    def source(self, address: str) -> SourceFolder:
        return SourceFolder(self.path / "sources" / digest(address))

    def pinned_folder(self, address: str) -> Path | None:
        """Return the folder of a source's files, or None if it has not been fetched."""
        source = self.source(address)
        return source.files if source.is_whole() else None

    def fitted_file(self, identity: str) -> Path:
        return self.path / "fitted" / identity / "blocks.json"

    def choice_file(self, choice: Choice) -> Path:
        return self.path / "choices" / choice.identity / "choice.json"

    def lock(self, name: str) -> Path:
        return self.path / "locks" / name


@dataclass(frozen=True)
class SourceFolder:
    """Files that were downloaded, and what they are pinned to."""

    path: Path

    @property
    def files(self) -> Path:
        return self.path / "files"

    @property
    def pin_file(self) -> Path:
        return self.path / "source.json"

    @property
    def fetched(self) -> Path:
        """The output of the rule `fetch`. It is not the pin file, because Snakemake removes outputs before a rerun."""
        return self.path / "fetched"

    def pin(self) -> dict[str, Any]:
        """The files' names, with their commit or checksum; empty before the first download."""
        return json.loads(self.pin_file.read_bytes()) if self.pin_file.exists() else {}

    def is_whole(self) -> bool:
        pin = self.pin()
        return bool(pin) and all((self.files / name).exists() for name in pin["files"])


@dataclass(frozen=True)
class StageFolder:
    """The files of one stage. Methods that write are only for the holder of its lock."""

    store: Store
    fingerprint: str

    @functools.cached_property
    def path(self) -> Path:
        return self.store.path / self.fingerprint

    @property
    def lock(self) -> Path:
        """The lock file. It is outside the folder, so that it stays valid while the folder is set aside."""
        return self.store.lock(self.fingerprint)

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.ckpt"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def blocks(self) -> Path:
        return self.path / "blocks.json"

    @property
    def hugging_face(self) -> Path:
        return self.path / "huggingface"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def conversion_stamp(self) -> Path:
        """Records the settings that huggingface/ and adapter/ were written with, and their contents."""
        return self.path / ".conversion.json"

    @property
    def frozen_weights(self) -> Path:
        return self.path / FROZEN_WEIGHTS

    @property
    def hydra(self) -> Path:
        return self.path / HYDRA_FOLDER

    @property
    def profile(self) -> Path:
        return self.path / "profile"

    @property
    def load_reports(self) -> Path:
        return self.path / "init.json"

    @property
    def train_log(self) -> Path:
        return self.path / "train.log"

    def log(self, kind: str) -> Path:
        """A rule's log, which Snakemake removes before each attempt."""
        return self.path / f"logs/{kind}.log"

    def evaluation(self, stage: Stage, split: Split) -> Path:
        """The metrics of a split, in a folder that is named by the evaluation's own fingerprint."""
        name = f"{split}.json"
        return self.path.joinpath("evaluations", stage.evaluation(split) + stage.version_of(name), name)

    def further_evaluation(self, stage: Stage, request: EvaluationRequest) -> Path:
        """The metrics of an entry of `evaluations`. For an earlier step, they are in that step's folder."""
        measured = self.store.folder(stage.evaluated_fingerprint(request))
        version = stage.version_of(request.file_name, measured.fingerprint)
        return measured.path / "evaluations" / (stage.further_evaluation(request.name) + version) / request.file_name

    def evaluation_files(self, stage: Stage) -> list[Path]:
        """Return the files of all evaluations that the stage can have."""
        further = [self.further_evaluation(stage, request) for request in stage.evaluation_requests.values()]
        return [*(self.evaluation(stage, split) for split in EVALUATED), *further]

    def output(self, label: str, settings: object, name: str, version: str = "") -> Path:
        """Return the path of a file derived from the weights, in a folder named by a digest of its settings."""
        return self.path / "outputs" / (digest([label, settings]) + version) / name

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.ckpt"

    @property
    def missing_kernel(self) -> Path:
        """The file in which a process tells the launcher of an operation without a deterministic kernel."""
        return self.path / "missing-kernel.txt"

    @property
    def divergence_notice(self) -> Path:
        """The file in which a process tells the launcher that training has diverged."""
        return self.path / "diverged.txt"

    @property
    def restart_request(self) -> Path:
        """The file whose presence asks the launcher to restart all processes."""
        return self.path / "restart-request"

    @property
    def placeholder_mark(self) -> Path:
        """Exists while the folder holds only the records of work on the remote, and not all files to use it."""
        return self.path / PLACEHOLDER_MARK

    def trace_at(self, step: int) -> Path:
        """The trace of a step after a checkpoint, which a resume is checked against."""
        return self.path / "checks" / f"trace-{step:08d}.json"

    def traced_steps(self) -> list[int]:
        return [int(file.stem.partition("-")[2]) for file in self.path.glob("checks/trace-*.json")]

    def probe_at(self, step: int) -> Path:
        """The model's outputs for the probe at a milestone, without the inputs."""
        return self.path / "checks" / f"probe-{step:08d}.pt"

    def result_at(self, step: int) -> Path:
        """The path in checkpoints/ of a result at this step. If the step was saved as shards, it is in their folder."""
        path = self.checkpoint_at(step)
        return path / self.checkpoint.name if path.is_dir() else path

    def record(self) -> Record:
        return record_in(self.path)

    def write_config(self, stage: Stage) -> None:
        settings = {"stage": stage.name, **stage.settings.plain()}
        atomic.write_text(self.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def stored_settings(self) -> dict[str, Any]:
        """The contents of config.yaml; empty if it is missing or damaged."""
        try:
            return dict(yaml.safe_load(self.config.read_bytes()))
        except (OSError, TypeError, ValueError, yaml.YAMLError):
            return {}

    def read_config(self) -> Settings | None:
        """The settings of the stage's last attempt; None if their file is missing or damaged."""
        try:
            return Settings.model_validate({key: one for key, one in self.stored_settings().items() if key != "stage"})
        except ValueError:
            return None

    def read_fingerprinted(self) -> dict[str, Any] | None:
        """Return the fingerprinted settings as plain values, or None if they are unknown."""
        if counted := self.record().counted:
            return counted
        settings = self.read_config()
        return settings.plain() if settings else None

    def update(self, **changes: Any) -> None:
        """Change fields of the record."""
        if changes.get("error"):
            changes["error"] = secret_values.hide(changes["error"])
        with _RECORD_LOCK:
            record = self.record().model_copy(update=changes)
            atomic.write_text(self.path / "stage.json", record.model_dump_json(indent=2) + "\n")

    @property
    def made_from(self) -> MadeFrom:
        return self.record().made_from

    def note(self, **changes: Any) -> None:
        """Update fields of the record's `made_from`."""
        with _RECORD_LOCK:
            made_from = self.made_from.model_copy(update=changes)
            atomic.write_text(self.path / MADE_FROM_COPY, made_from.model_dump_json())
            self.update(made_from=made_from)

    def depend_on(self, conditions: Mapping[str, str]) -> None:
        """Add to the conditions that the result depends on."""
        recorded = self.made_from.conditions
        if {**recorded, **conditions} != recorded:
            self.note(conditions={**recorded, **conditions})

    def has_intact_blocks(self) -> bool:
        return self.blocks.exists() and self.record().blocks in (None, file_digest(self.blocks))

    def has_work(self) -> bool:
        """Whether it holds a result or a checkpoint to resume from, or is the placeholder of one."""
        if self.record().state == "done" or self.placeholder_mark.exists():
            return True
        return self.checkpoint.exists() or any(self.checkpoints.glob("step-*"))

    def remove_derived_files(self) -> None:
        """Remove the files that other rules derived from an earlier final checkpoint."""
        self.remove_conversion()
        (self.path / RECIPE).unlink(missing_ok=True)
        for folder in (self.path / "evaluations", self.path / "outputs"):
            shutil.rmtree(folder, ignore_errors=True)

    def remove_conversion(self) -> None:
        """Remove all that the rule `convert` writes."""
        self.model.unlink(missing_ok=True)
        self.conversion_stamp.unlink(missing_ok=True)
        for folder in (self.hugging_face, self.adapter):
            shutil.rmtree(folder, ignore_errors=True)

    def final_checkpoint(self) -> Path | None:
        """The result of a finished stage, under whichever of its two names is left.

        Snakemake removes checkpoint.ckpt whenever it schedules the stage, but not the name in checkpoints/.
        """
        record = self.record()
        if record.state != "done" or record.step is None:
            return None
        return next((path for path in (self.checkpoint, self.result_at(record.step)) if path.exists()), None)

    def restore_result_names(self) -> bool:
        """Give a finished stage's result both of its names. False if there is no such result."""
        final, step = self.final_checkpoint(), self.record().step
        if final is None or step is None:
            return False
        for name in (self.result_at(step), self.checkpoint):
            if not name.exists():
                atomic.hard_link(final, name)
        return True

    def is_built_on_replaced(self) -> bool:
        """Whether any weights or files that this result was built on have since been replaced."""
        return self.store.has_replaced(self.made_from.results)

    def set_aside(self) -> Path:
        """Move the folder into set-aside/, leave an empty one, and return the new path."""
        stem = f"{self.fingerprint}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (self.store.set_aside / (f"{stem}-{n}" if n else stem) for n in itertools.count())
        destination = next(name for name in names if not name.exists())
        with atomic.writing(destination):
            destination.parent.mkdir(exist_ok=True)
            self.path.rename(destination)
            self.path.mkdir()
        return destination


def result_folders(store: Store) -> list[str]:
    """Return the result roots, whose files are never treated as data."""
    roots = (store.root, Store().root)
    return list({project_path(str(path)) for root in roots for path in (root, os.path.realpath(root))})
