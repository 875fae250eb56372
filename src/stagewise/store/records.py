"""stage.json, the record of a stage's or a task's progress."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from stagewise.config.schema.sections import Skip
from stagewise.errors import StagewiseError
from stagewise.plan.rollbacks import Rollback
from stagewise.plan.stages import Stage
from stagewise.provenance.made_from import MadeFrom, Span
from stagewise.runtime import hash_seeds
from stagewise.store.migrations import format_1

FORMAT = 2
"""The version of the format of stage folders and checkpoints."""
REVISION = 3
"""Incremented by each release that fixes a wrong result; see migrations/corrected_faults.py."""
MADE_FROM_COPY = ".made_from.json"
"""A backup in case stage.json is lost, as the checkpoints do not record which code and data made them."""


class TaskRecord(BaseModel):
    """The files and metrics of a task that has succeeded."""

    files: list[str]  # the first LISTED_FILES names, to detect removed files
    metrics: dict[str, float | None]


class Divergence(BaseModel):
    """What a stage diverged with. With other code, data or conditions, it is tried again."""

    error: str
    span: Span
    conditions: dict[str, str]


class Record(BaseModel):
    """The contents of stage.json."""

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")

    format: int = FORMAT
    revision: int = 0  # of the release that began the stage
    state: Literal["waiting", "running", "interrupted", "failed", "done"] = "waiting"
    step: int | None = None  # of the newest checkpoint, or of the result
    reached: int | None = None  # the last step trained, even if the result is an earlier one
    kept: list[int] = []  # the steps of milestones and of the best checkpoints
    ended_by: str | None = None
    best: dict[str, Any] | None = None  # a validation's step, score and metrics
    rollbacks: list[Rollback] = []
    skipped: list[Skip] = []  # by those rollbacks
    bad_samples: list[list[Any]] | None = None  # by dataset, the indices of the step at which `recovery` gave up
    error: str | None = None
    diverged: Divergence | None = None  # only for a stage that a choice rests on
    attempts: int = 0
    slurm_job: str | None = None
    out_of_time: bool = False  # why it was interrupted
    forced: bool = False  # if so, it does not resume from a shorter stage's checkpoint
    lineage: str | None = None
    uncapped_lineage: str | None = None  # this and the next two are as in `Stage`
    declared: str | None = None
    unramped: str | None = None
    ramps: dict[str, dict[int, int | float]] = {}  # the config's
    # From the newest checkpoint:
    start: int = 0
    held: dict[str, float] = {}
    length_was_read: bool = False
    former_digests: dict[str, str] = {}  # see `Stage.former_digests`
    counted: dict[str, Any] | None = None  # the fingerprinted settings, if they differ from config.yaml
    weights: str | None = None  # a digest of the final weights, or of a task's files
    blocks: str | None = None  # the SHA-256 of blocks.json
    hash_seed: str | None = None  # PYTHONHASHSEED, which decides the order of a set of strings
    hugging_face: bool = False  # whether its model has Hugging Face parts or an adapter
    task: TaskRecord | None = None
    made_from: MadeFrom = MadeFrom()


def record_in(folder: Path) -> Record:
    """Return the folder's record, or a waiting one if it has none."""
    file = folder / "stage.json"
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise StagewiseError(f"{folder} was written by a newer Stagewise. Upgrade to use it.")
        return Record.model_validate(format_1.current_record(stored))
    except (FileNotFoundError, NotADirectoryError):
        with suppress(OSError, ValueError):
            return Record(made_from=MadeFrom.model_validate_json((folder / MADE_FROM_COPY).read_bytes()))
        return Record()
    except (ValueError, KeyError, TypeError):
        raise StagewiseError(
            f"{file} is damaged. Remove it: the next run writes it again from the stage's checkpoints."
        ) from None


def hash_seed_in(folder: Path) -> str:
    return record_in(folder).hash_seed or hash_seeds.default()


def has_same_lineage(record: Record, stage: Stage) -> bool:
    """Whether the two stages differ at most in their lengths, skips and ramps."""
    is_uncapped_alike = record.uncapped_lineage is not None and record.uncapped_lineage == stage.uncapped_lineage
    return record.lineage == stage.lineage or is_uncapped_alike
