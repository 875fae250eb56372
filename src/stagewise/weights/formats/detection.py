"""Opens a checkpoint, detecting its format from its content. No tensor is read, and no code runs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagewise.checkpoints import checksums, opening
from stagewise.errors import StagewiseError, some_of
from stagewise.tensor_files import torch_archives
from stagewise.tensor_files.distributed import files_beside, read_distributed
from stagewise.tensor_files.safetensors_reader import read_safetensors
from stagewise.tensor_files.stored_tensors import UnreadableCheckpoint
from stagewise.tensor_files.unpickling import ModuleEntries, simplified


@dataclass(frozen=True)
class CheckpointFile:
    """An opened checkpoint, whose tensors are still in their files."""

    path: Path
    format: str
    content: Any  # with `StoredTensor` for tensors
    files: list[Path]
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def is_module(self) -> bool:
        return isinstance(self.content, ModuleEntries)

    def number(self, *names: str) -> int | None:
        """Return the first of these entries that is a non-negative integer."""
        entries: dict[str, Any] = dict(self.metadata)
        if isinstance(self.content, dict):
            entries.update(self.content)
        for name in names:
            if _is_count(entries.get(name)):
                return int(entries[name])
        return None

    @property
    def step(self) -> int | None:
        return self.number("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter")


def _is_count(value: Any) -> bool:
    """Whether the value is a non-negative integer, possibly as text, as in safetensors metadata."""
    if type(value) is str:
        return value.isascii() and value.isdigit() and len(value) < 19
    return type(value) is int and 0 <= value < 2**63


def open_checkpoint(path: Path) -> CheckpointFile:
    """`path` is a file, the index of shards, or the folder of a distributed checkpoint."""
    with _reporting_damage(path):
        if (path / opening.OUTLINE).exists():
            return CheckpointFile(path, "torch.distributed.checkpoint", *opening.open_folder(path))
        if path.is_dir():
            content, files = read_distributed(path)
            return CheckpointFile(path, "torch.distributed.checkpoint", content, files)
        with path.open("rb") as file:
            head = file.read(256)
        if head.startswith(torch_archives.ZIP_MAGIC):
            return CheckpointFile(path, "PyTorch zip", *opening.open_file(path))
        if torch_archives.LEGACY_MAGIC in head[:32]:
            return CheckpointFile(path, "PyTorch legacy", simplified(torch_archives.read_legacy(path)), [path])
        if head[8:9] == b"{" and head[4:8] == bytes(4):  # an 8-byte length, then JSON
            tensors, metadata = read_safetensors(path)
            return CheckpointFile(path, "safetensors", tensors, [path], metadata)
        if path.name.endswith(".index.json"):
            return _open_shards(path)
    raise UnreadableCheckpoint(f"{path} {_describe_other_file(head)}")


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except checksums.DamagedCheckpoint as error:
        raise UnreadableCheckpoint(str(error)) from None
    except StagewiseError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise UnreadableCheckpoint(f"{error.filename} cannot be read: {error.strerror}.") from None
    except EOFError:
        raise UnreadableCheckpoint(f"{path} is cut off. Copy it again.") from None
    except Exception as error:  # a damaged file can make a parser raise anything
        cause = str(error)[:200] if isinstance(error, ValueError) else type(error).__name__
        raise UnreadableCheckpoint(f"{path} is damaged or cut off ({cause}). Copy it again.") from None


def _describe_other_file(head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. Copy it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if text.startswith(b"<"):
        return "is an HTML page, not a checkpoint. Download the file itself, not the page that shows it or a login."
    if head.startswith(b"\x1f\x8b"):
        return "is compressed with gzip. Unpack it first."
    return "is not a checkpoint: neither torch.save nor safetensors wrote it, or its start is damaged."


def shard_names(index: Path) -> list[str]:
    """The files that a Hugging Face index lists."""
    with _reporting_damage(index):
        names: list[str] = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).name != name or name.endswith(".json") for name in names):
            raise UnreadableCheckpoint(
                f"{index} names shards that are not the weight files beside it: {some_of(names)}."
            )
    return names


def _open_shards(index: Path) -> CheckpointFile:
    shards = [open_checkpoint(path) for path in files_beside(index, shard_names(index))]
    tensors = {key: value for shard in shards for key, value in shard.content.items()}
    if missing := [key for key in json.loads(index.read_bytes())["weight_map"] if key not in tensors]:
        raise UnreadableCheckpoint(f"{index} lists {some_of(missing)}, which no shard holds.")
    files = [index, *(shard.path for shard in shards)]
    return CheckpointFile(index, f"{len(shards)} shards", tensors, files, shards[0].metadata)
