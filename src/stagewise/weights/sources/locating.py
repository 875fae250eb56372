"""Resolves a source to a local checkpoint, or to the address to fetch it from."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from stagewise.checkpoints import checksums
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.plan.stages import ADAPTER_FILES
from stagewise.store.outputs import verified_output, verify_side_files
from stagewise.tensor_files.distributed import is_distributed
from stagewise.tensor_files.stored_tensors import UnreadableCheckpoint
from stagewise.weights.formats import deepspeed
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint

log = logging.getLogger(__name__)

SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
# The usual weight files in a model's folder or repository, in order of preference.
USUAL_NAMES = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *ADAPTER_FILES,
)

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_HUB = re.compile(rf"hf://{_REPO}(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>.*))?")
_SHORT_HUB = re.compile(rf"{_REPO}/(?P<file>.+)")


@dataclass(frozen=True)
class HubFile:
    """A file or folder in a repository of the Hugging Face Hub."""

    repo: str
    revision: str | None
    file: str | None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repo}{revision}/{self.file or ''}".rstrip("/")


def remote(source: str) -> HubFile | str | None:
    """Return the source as a Hub file or a URL, or None if it is a local path."""
    if source.startswith(("http://", "https://")):
        return source
    if source.startswith("hf://"):
        if (match := _HUB.fullmatch(source)) is None or ".." in source.split("/"):
            raise StagewiseError(f"{source} is not of the form hf://org/repo[@revision][/file].")
        return HubFile(match["repo"], match["revision"] and unquote(match["revision"]), match["file"] or None)
    first = source.partition("/")[0]
    match = _SHORT_HUB.fullmatch(source)
    # If the first part is a local folder, or a near miss for one, this is a mistyped local path.
    if match is None or ".." in source.split("/") or Path(first).exists() or _near_miss(Path(first)):
        return None
    return HubFile(match["repo"], None, match["file"])


def _near_miss(path: Path) -> str:
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return did_you_mean(path.name, names, cutoff=0.8)


def open_local(source: str | Path) -> CheckpointFile:
    """Open a file, a folder that is one checkpoint, or the newest in a folder of checkpoints."""
    path = Path(source).expanduser()
    if not path.exists():
        absent = next(part for part in reversed([path, *path.parents]) if not part.exists())
        inner = f': there is no "{absent.name}" in {absent.parent.absolute()}' if absent != path else ""
        raise StagewiseError(f"{source} does not exist{inner}.{_near_miss(absent)}")
    single = _single_checkpoint(path)
    return open_checkpoint(single) if single else _highest_step(path)


def verified(checkpoint: CheckpointFile) -> CheckpointFile:
    """Verify the checkpoint against any checksum that Stagewise stored with it, and return it."""
    checksums.verify_if_checksummed(checkpoint.path)
    verified_output(checkpoint.path)
    folder = checkpoint.path.resolve().parent
    verified_output(folder)  # an export
    verify_side_files(folder.parent / "model.safetensors", folder.name)  # huggingface/ and adapter/
    return checkpoint


def _single_checkpoint(path: Path) -> Path | None:
    """Return the path to open if `path` is, or holds, a single checkpoint; otherwise None."""
    if not path.is_dir() or is_distributed(path):
        return path
    if file := deepspeed.model_file(path):
        return file
    names = list(USUAL_NAMES)
    if (path / "stage.json").exists():
        names.insert(0, "checkpoint.ckpt")
    for name in names:
        if (path / name).exists():
            return path / name
    indexes = list(path.glob("*.index.json"))
    return indexes[0] if len(indexes) == 1 else None


def _is_checkpoint(path: Path) -> bool:
    return _single_checkpoint(path) is not None


def _highest_step(folder: Path) -> CheckpointFile:
    """Open the readable checkpoint with the highest step."""
    if (folder / "stage.json").exists() and (folder / "checkpoints").is_dir():
        folder = folder / "checkpoints"
    entries = [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".") and (_is_checkpoint(path) if path.is_dir() else path.suffix in SUFFIXES)
    ]
    if any(re.search(r"-\d+-of-\d+\.", path.name) for path in entries):
        raise StagewiseError(f"{folder} holds shards, but not their index (*.index.json).")
    readable, problems = [], []
    for path in entries:
        try:
            checkpoint = open_local(path)
            readable.append((_progress(checkpoint, path), checkpoint))
        except UnreadableCheckpoint as error:
            problems.append(str(error))
    readable.sort(key=lambda entry: entry[0], reverse=True)
    if len(readable) > 1 and all(progress == (-1, -1) for progress, _ in readable):
        names = some_of(checkpoint.path.name for _, checkpoint in readable)
        raise StagewiseError(f"{folder} holds checkpoints that do not record their step: {names}. Name one of them.")
    for _, checkpoint in readable:
        try:
            if checksums.has_checksum(checkpoint.path):
                checksums.verify(checkpoint.path)
        except checksums.DamagedCheckpoint as error:
            problems.append(str(error))
            continue
        if checkpoint is not readable[0][1]:
            raise UnreadableCheckpoint(f"{problems[-1]} To take the older {checkpoint.path} instead, name that file.")
        for problem in problems:
            log.warning("Skipping a checkpoint: %s", problem)
        return checkpoint
    raise UnreadableCheckpoint("\n  ".join([f"{folder} holds no readable checkpoint.", *problems]))


def _progress(checkpoint: CheckpointFile, path: Path) -> tuple[int, int]:
    """Return a sort key: the step that the checkpoint records, then the step in its name; -1 if there is none."""
    named = re.search(r"step\D?(\d+)", path.name) or re.search(r"(\d+)\D*$", path.name)
    in_name = int(named[1]) if named else -1
    recorded = checkpoint.step if checkpoint.step is not None else checkpoint.number("epoch")
    if recorded is None:
        return in_name, in_name
    return recorded, in_name
