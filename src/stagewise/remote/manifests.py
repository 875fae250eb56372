"""A manifest: one state of a stage's or a task's folder on the remote. It is written last, and never changed.

Anyone who can write to the remote can write a manifest, so all its names are checked before they are used.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stagewise.plan.rollbacks import RECOVERY, RollbackHistory
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.edits import ReadArchive, edits_between
from stagewise.provenance.made_from import Inputs, Kept, MadeFrom
from stagewise.store.attempts import Attempt
from stagewise.store.outputs import OutputRecord
from stagewise.store.records import FORMAT, Record

PART_BYTES = 1 << 24
"""A file is stored in objects of this size. It is part of the format."""
FOLDER_NAME = r"[0-9a-f]{16}(?:-\d{1,9})?"
RESULT = "checkpoint.ckpt"

_CHECKPOINT = re.compile(r"checkpoints/step-(\d{8,19})\.ckpt(/[^/]+)?")
_OTHER_FILE = re.compile(
    r"(checkpoint|frozen)\.ckpt|metrics\.csv|(init|blocks|\.conversion)\.json|probe\.pt|recipe\.zip"
    r"|model\.safetensors|checks/trace-\d+\.json|(huggingface|adapter|files|evaluations|outputs)/.+",
    re.DOTALL,
)
_OUTPUT = re.compile(rf"model\.safetensors|(evaluations|outputs)/{FOLDER_NAME}/[^/.][^/]*")


class _Sent(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Blob(_Sent):
    """The contents of a file."""

    key: Annotated[str, Field(pattern=rf"^(files/{FOLDER_NAME}/[0-9a-f]{{32}})?$")] = ""  # empty until it is sent
    size: Annotated[int, Field(ge=0, le=1 << 46)]
    checksum: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]  # SHA-256, or what a checkpoint's trailer holds
    crc: int = 0  # of what was sent. Downloads check this, which is quicker; jobs check the other when they read it.
    has_trailer: bool = False
    is_milestone: bool = False
    is_executable: bool = False

    def parts(self) -> Iterator[tuple[str, int]]:
        """Yield the key and the size of each object."""
        for number, start in enumerate(range(0, self.size, PART_BYTES)):
            yield f"{self.key}.{number}", min(PART_BYTES, self.size - start)


class SentOutput(_Sent):
    """A conversion, an evaluation or an export."""

    record: OutputRecord
    kept: list[Kept] = []


class Progress(NamedTuple):
    """How far a folder has come. Further is greater."""

    is_done: bool
    rollbacks: int = 0
    step: int = -1  # of the newest checkpoint, if there is one
    has_diverged: bool = False


class Manifest(_Sent):
    format: Literal[1] = 1
    folder: Annotated[str, Field(pattern=f"^{FOLDER_NAME}$")]
    store_id: str  # of the sender
    run: str
    sent_at: float = 0
    record: Record
    config: str  # config.yaml
    kept: list[Kept] = []
    attempts: list[Attempt] = []
    pins: dict[str, dict[str, Any]] = {}  # by address, the version of each download that it has used
    files: dict[str, Blob] = {}  # by path in the folder
    outputs: dict[str, SentOutput] = {}  # by path; their files are in `files`
    # Only for a task:
    outputs_read: dict[str, str] = {}  # see `outputs_used_by`
    withholds_files: bool = False
    side_files: list[str] = []  # those that it wrote outside its folder, which are not sent
    links: dict[str, str] = {}  # and their targets. These paths and the next start at its files.
    empty_folders: list[str] = []

    @model_validator(mode="after")
    def _stays_inside(self) -> Self:
        pinned = [pin.get("files") for pin in self.pins.values()]
        if self.record.format > FORMAT or not all(isinstance(names, list) and names for names in pinned):
            raise ValueError("has an unknown format")
        of_task = [*self.links, *self.empty_folders]
        paths = [*self.files, *of_task, *self.links.values(), *(name for names in pinned for name in names or ())]
        paths += [name for path, output in self.outputs.items() for name in (path, *output.record.files)]
        wrong = [path for path in paths if not is_inner_path(path)]
        wrong += [name for name in self.files if not (_CHECKPOINT.fullmatch(name) or _OTHER_FILE.fullmatch(name))]
        wrong += [path for path in self.outputs if not _OUTPUT.fullmatch(path)]
        converted = self.outputs["model.safetensors"].record.files if "model.safetensors" in self.outputs else {}
        wrong += [name for name in converted if not name.startswith(("model.safetensors", "huggingface/", "adapter/"))]
        leaves = {*self.files, *(f"files/{name}" for name in of_task)}
        wrong += [name for name in leaves if not leaves.isdisjoint(map(str, PurePosixPath(name).parents))]
        records = [self.record.made_from, *(output.record.made_from for output in self.outputs.values())]
        wrong += [name for one in records for name in one.results if not re.fullmatch(FOLDER_NAME, name)]
        wrong += [name for name in self.archives if not re.fullmatch("[0-9a-f]{16}", name)]
        _history(self.record.made_from)
        if wrong:
            raise ValueError(f"names {wrong[0]!r}, which is no part of a result")
        return self

    def text(self) -> bytes:
        return json.dumps(self.model_dump()).encode()  # pydantic's own JSON cannot hold every file name

    @property
    def is_done(self) -> bool:
        return self.record.state == "done"

    @property
    def checkpoints(self) -> dict[int, dict[str, Blob]]:
        """By step, the files of each checkpoint in checkpoints/."""
        found: dict[int, dict[str, Blob]] = {}
        for name, blob in self.files.items():
            if (step := step_of(name)) is not None:
                found.setdefault(step, {})[name] = blob
        return dict(sorted(found.items()))

    @property
    def progress(self) -> Progress:
        if self.is_done:
            return Progress(is_done=True)
        record = self.record
        return Progress(False, len(record.rollbacks), max(self.checkpoints, default=-1), bool(record.diverged))

    @property
    def archives(self) -> set[str]:
        """The names of the source archives that its records name."""
        inputs: list[Inputs] = [*self.record.made_from.spans, *self.kept]
        inputs += [self.record.diverged.span] if self.record.diverged else []
        for output in self.outputs.values():
            inputs += [*output.record.made_from.spans, *output.kept]
        return {one.code.archive for one in inputs if one.code.archive}

    def files_of_output(self, path: str) -> list[str]:
        names = [str(PurePosixPath(path).parent / name) for name in self.outputs[path].record.files]
        stamp = [".conversion.json"] if "/" not in path and ".conversion.json" in self.files else []
        return [*stamp, *sorted(names, key=lambda name: name == path)]  # the rule's own output comes last

    @property
    def own_files(self) -> list[str]:
        """The files that belong to no output, and to no checkpoint in checkpoints/."""
        of_outputs = {name for path in self.outputs for name in self.files_of_output(path)}
        return [name for name in self.files if name not in of_outputs and step_of(name) is None]


def is_inner_path(path: object) -> bool:
    """Whether it is a relative path that cannot leave the folder where it starts."""
    return isinstance(path, str) and "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


def step_of(name: str) -> int | None:
    """Return the step of a file in checkpoints/, or None for any other file."""
    match = _CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else None


def fingerprint_of(folder_name: str) -> str:
    return folder_name.partition("-")[0]


def family_of(result: Stage | Task) -> str:
    """Name the group of manifests to look in. Stages that differ only in length, skips or ramps share one."""
    return (result.uncapped_lineage or result.lineage) if isinstance(result, Stage) else result.declared


def _agree(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    return all(second.get(name, value) == value for name, value in first.items())


def has_same_pins(first: Mapping[str, Mapping[str, Any]], second: Mapping[str, Mapping[str, Any]]) -> bool:
    def versions(pins: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
        return {address: str(pin.get("commit") or pin.get("sha256")) for address, pin in pins.items()}

    return _agree(versions(first), versions(second))


def _history(made_from: MadeFrom) -> RollbackHistory:
    return RollbackHistory.model_validate_json(made_from.conditions.get(RECOVERY, "{}"))


def continues(later: MadeFrom, earlier: MadeFrom, read_archive: ReadArchive, *, after_edits: bool) -> bool:
    """Whether `later` has the code, data and conditions of `earlier`. With `after_edits`, it may have had them."""
    if not (later.spans and earlier.spans):
        return False
    fixed = {name: value for name, value in earlier.conditions.items() if name != RECOVERY}
    if not (_agree(fixed, later.conditions) and _agree(later.results, earlier.results)):
        return False
    if not _history(earlier).leads_to(_history(later)):
        return False
    last = earlier.spans[-1]
    return any(
        span.identity == last.identity or not edits_between(last, span, read_archive)
        for span in (later.spans if after_edits else later.spans[-1:])
    )
