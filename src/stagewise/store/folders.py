"""Where a stage's files lie, and the record that says how far it has come."""

from __future__ import annotations

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from stagewise import hash_seeds
from stagewise.config.schema.value_types import Split
from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest
from stagewise.store import atomic

FORMAT = 1
REVISION = 1
"""Counts the releases that corrected a wrong result. workflow/corrections.py knows what each one corrected."""
RESULTS = Path("results")
STORE = RESULTS / "_store"  # no safe name starts with an underscore


class Record(BaseModel):
    """The contents of stage.json."""

    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    revision: int = 0  # of the release that began the stage
    state: Literal["waiting", "running", "interrupted", "failed", "done"] = "waiting"
    step: int | None = None
    reached: int | None = None  # the last step, also where the result is an earlier one
    kept: list[int] = []  # the steps of milestones and of the best checkpoints
    ended_by: str | None = None
    best: dict[str, Any] | None = None  # a validation's step, score and metrics
    error: str | None = None
    attempts: int = 0
    slurm_job: str | None = None
    out_of_time: bool = False  # why it was interrupted
    forced: bool = False
    lineage: str | None = None
    weights: str | None = None  # a digest of the final weights
    built_on: dict[str, str] = {}  # fingerprint to digest of the weights that this stage started from
    relied_on: dict[str, str] = {}
    hash_seed: str | None = None  # PYTHONHASHSEED, which decides the order of a set of strings
    hugging_face: bool = False  # whether its conversion writes huggingface/
    modules: dict[str, str] = {}  # the user's source files, path to digest
    commit: str | None = None
    packages: dict[str, str] = {}


@dataclass(frozen=True)
class SourceFolder:
    """Weights that were fetched."""

    source: str

    @property
    def path(self) -> Path:
        return STORE / "sources" / digest(self.source)

    @property
    def files(self) -> Path:
        return self.path / "files"

    @property
    def pin_file(self) -> Path:
        return self.path / "source.json"

    @property
    def fetched(self) -> Path:
        """The rule's output. The pin is none, as Snakemake would remove it."""
        return self.path / "fetched"

    def pin(self) -> dict[str, Any]:
        return json.loads(self.pin_file.read_bytes()) if self.pin_file.exists() else {}


def fitted_file(identity: str) -> Path:
    return STORE / "fitted" / identity / "blocks.json"


def record_in(folder: Path) -> Record:
    file = folder / "stage.json"
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise StagewiseError(f"{folder} was written by a newer Stagewise. Upgrade to use it.")
        return Record.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except (ValueError, KeyError, TypeError):
        raise StagewiseError(
            f"{file} is damaged. Remove it: the next run writes it again from the stage's checkpoints."
        ) from None


def hash_seed_in(folder: Path) -> str:
    return record_in(folder).hash_seed or hash_seeds.default()


def revision_mark(output: Path) -> Path:
    """Beside a fit or an evaluation, the file that says which revision made it. Revision 0 wrote none."""
    return output.with_name(f".{output.name}.revision")


@dataclass(frozen=True)
class StageFolder:
    fingerprint: str

    @classmethod
    def all(cls) -> Iterator[StageFolder]:
        return (cls(record.parent.name) for record in sorted(STORE.glob("*/stage.json")))

    @property
    def path(self) -> Path:
        return STORE / self.fingerprint

    @property
    def lock(self) -> Path:
        """Outside the folder, so that it holds while the folder is set aside."""
        return STORE / "locks" / self.fingerprint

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
    def metrics_copy(self) -> Path:
        """Compressed. For a result that is a best checkpoint, whose own copy ends at its step."""
        return self.path / ".metrics.csv.z"

    @property
    def claim(self) -> Path:
        """The record's `relied_on` again. It outlasts the folder, so that results which stepped aside are found."""
        return STORE / "claims" / self.fingerprint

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
    def load_reports(self) -> Path:
        return self.path / "init.json"

    @property
    def train_log(self) -> Path:
        return self.path / "train.log"

    def log(self, kind: str) -> Path:
        """A rule's log, which Snakemake removes before each attempt."""
        return self.path / "logs" / f"{kind}.log"

    def evaluation(self, split: Split, fingerprint: str) -> Path:
        return self.path / "evaluations" / fingerprint / f"{split}.json"

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.ckpt"

    def record(self) -> Record:
        return record_in(self.path)

    def update(self, **changes: Any) -> None:
        """Only the holder of the lock may call this."""
        record = self.record().model_copy(update=changes)
        atomic.write_text(self.path / "stage.json", record.model_dump_json(indent=2) + "\n")

    def relied_on(self) -> dict[str, str]:
        record = self.record()
        if record.relied_on or record.attempts or not self.claim.exists():
            return record.relied_on
        claimed: dict[str, str] = json.loads(self.claim.read_bytes())
        return claimed

    def rely_on(self, aspects: dict[str, str]) -> None:
        """Only the holder of the lock may call this."""
        self.update(relied_on=aspects)
        if aspects:
            atomic.write_text(self.claim, json.dumps(aspects))
        else:
            self.claim.unlink(missing_ok=True)

    def remove_derived_files(self) -> None:
        """What other rules made of an earlier final checkpoint. Only the holder of the lock may call this."""
        self.model.unlink(missing_ok=True)
        for folder in (self.hugging_face, self.path / "evaluations", self.path / "outputs"):
            shutil.rmtree(folder, ignore_errors=True)

    def final_checkpoint(self) -> Path | None:
        """The result of a finished stage, under whichever of its two names is left.

        Snakemake removes checkpoint.ckpt whenever it schedules the stage, but not the name in checkpoints/.
        """
        record = self.record()
        if record.state != "done" or record.step is None:
            return None
        return next((path for path in (self.checkpoint, self.checkpoint_at(record.step)) if path.exists()), None)

    def publish(self) -> bool:
        """Give a finished stage's result both of its names. False if there is no such result."""
        final, step = self.final_checkpoint(), self.record().step
        if final is None or step is None:
            return False
        for name in (self.checkpoint_at(step), self.checkpoint):
            if not name.exists():
                atomic.hard_link(final, name)
        return True

    def outdated(self) -> bool:
        """Whether weights that this stage was built on have since been replaced by others."""
        for fingerprint, weights in self.record().built_on.items():
            source = StageFolder(fingerprint).record()
            if source.state == "done" and source.weights != weights:
                return True
        return False

    def set_aside(self) -> Path:
        """Move the folder out of the way, whole. Only the holder of the lock may call this."""
        stem = f"{self.fingerprint}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (STORE / "set-aside" / (f"{stem}-{n}" if n else stem) for n in itertools.count())
        place = next(name for name in names if not name.exists())
        with atomic.writing(place):
            place.parent.mkdir(exist_ok=True)
            self.path.rename(place)
            self.path.mkdir()
        return place
