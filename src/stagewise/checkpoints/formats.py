"""Opens a checkpoint of any format, which is told by content. No tensor is read, and no code runs."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagewise.checkpoints import archives
from stagewise.checkpoints.stored import DTYPES, Blob, Stored, Unreadable, dense_stride
from stagewise.checkpoints.unpickling import ModuleEntries, simplified, unpickle
from stagewise.errors import StagewiseError, some_of

DISTRIBUTED = ".metadata"
MAX_HEADER_BYTES = 100_000_000
_BY_CODE = {dtype.code: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: str
    content: Any  # with `Stored` for tensors
    files: list[Path]
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def is_module(self) -> bool:
        return isinstance(self.content, ModuleEntries)

    def number(self, *names: str) -> int | None:
        """The first of these entries that is a whole number."""
        entries = {**self.metadata, **(self.content if isinstance(self.content, dict) else {})}
        values = (entries[name] for name in names if name in entries)
        return next((int(value) for value in values if type(value) in (int, str) and _is_count(value)), None)

    @property
    def step(self) -> int | None:
        return self.number("global_step", "step", "steps", "iteration", "iter_num", "iter")


def _is_count(value: int | str) -> bool:
    return 0 <= value < 2**63 if isinstance(value, int) else value.isascii() and value.isdigit() and len(value) < 19


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is a file, the index of shards, or the folder of a distributed checkpoint."""
    with _damage_in(path):
        if path.is_dir():
            return _distributed(path)
        with path.open("rb") as file:
            head = file.read(256)
        if head.startswith(b"PK\x03\x04"):
            return Checkpoint(path, "PyTorch zip", simplified(archives.read_zip(path)), [path])
        if archives.LEGACY_MAGIC in head[:32]:
            return Checkpoint(path, "PyTorch legacy", simplified(archives.read_legacy(path)), [path])
        if head[8:9] == b"{" and head[4:8] == bytes(4):
            return _safetensors(path, int.from_bytes(head[:8], "little"))
        if path.name.endswith(".index.json"):
            return _sharded(path)
    raise Unreadable(f"{path} {_what_else(head)}")


@contextmanager
def _damage_in(path: Path) -> Iterator[None]:
    try:
        yield
    except StagewiseError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise Unreadable(f"{error.filename} cannot be read: {error.strerror}.") from None
    except EOFError:
        raise Unreadable(f"{path} is cut off. Copy it again.") from None
    except Exception as error:  # damage can show as any error, anywhere in a parser
        cause = str(error)[:200] if isinstance(error, ValueError) else type(error).__name__
        raise Unreadable(f"{path} is damaged or cut off ({cause}). Copy it again.") from None


def _what_else(head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. Copy it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if text.startswith(b"<"):
        return "is an HTML page, not a checkpoint. Download the file itself, not the page that shows it or a login."
    if head.startswith(b"\x1f\x8b"):
        return "is compressed with gzip. Unpack it first."
    return "is no checkpoint: neither torch.save nor safetensors has written it, or its start is damaged."


def _safetensors(path: Path, length: int) -> Checkpoint:
    size = path.stat().st_size
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise EOFError
    with path.open("rb") as file:
        header = json.loads(file.read(8 + length)[8:])
    metadata = {str(key): str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
    tensors = {}
    for key, entry in header.items():
        (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
        if entry["dtype"] not in _BY_CODE:
            raise Unreadable(f"{path} holds {key} as {entry['dtype']}, which is not supported.")
        if 8 + length + end > size:
            raise Unreadable(f"{path} is cut off: it ends before its tensors do. Copy it again.")
        Stored("uint8", (*shape, begin, end)).check()
        blob = Blob(path, 8 + length + begin, end - begin)
        tensors[key] = Stored(_BY_CODE[entry["dtype"]], shape, dense_stride(shape), 0, blob)
        if tensors[key].size != blob.size:
            raise ValueError(f"{key} does not fill its data")
    # safetensors' save_model notes the other names of tied weights here.
    tied = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors and "." in name}
    return Checkpoint(path, "safetensors", {**tied, **tensors}, [path], metadata)


def shard_names(index: Path) -> list[str]:
    with _damage_in(index):
        names: list[str] = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).name != name or name.endswith(".json") for name in names):
            raise Unreadable(f"{index} names shards that are not the weight files beside it: {some_of(names)}.")
    return names


def _beside(index: Path, names: list[str]) -> list[Path]:
    if missing := [name for name in names if Path(name).name != name or not index.with_name(name).is_file()]:
        raise Unreadable(f"{index.parent} lacks {len(missing)} of its {len(names)} shards: {some_of(missing)}.")
    return [index.with_name(name) for name in names]


def _sharded(index: Path) -> Checkpoint:
    shards = [open_checkpoint(path) for path in _beside(index, shard_names(index))]
    tensors = {key: value for shard in shards for key, value in shard.content.items()}
    if missing := [key for key in json.loads(index.read_bytes())["weight_map"] if key not in tensors]:
        raise Unreadable(f"{index} lists {some_of(missing)}, which no shard holds.")
    files = [index, *(shard.path for shard in shards)]
    return Checkpoint(index, f"{len(shards)} shards", tensors, files, shards[0].metadata)


def _distributed(folder: Path) -> Checkpoint:
    index = folder / DISTRIBUTED
    described = unpickle(io.BytesIO(index.read_bytes())).state
    places = [(key.state, place.state) for key, place in described["storage_data"].items()]
    files = _beside(index, sorted({place["relative_path"] for _, place in places}))
    parts: dict[str, list[Any]] = {}
    for key, place in places:
        file = folder / place["relative_path"]
        if place["offset"] + place["length"] > file.stat().st_size:
            raise Unreadable(f"{file} is cut off. Copy it again.")
        part = archives.read_zip(file, place["offset"], place["length"])
        parts.setdefault(key["fqn"], []).append((tuple(key.get("offset") or ()), part))
    content: dict[str, Any] = {}
    for name, entry in described["state_dict_metadata"].items():
        value = parts[name][0][1]
        if entry.kind.endswith(".TensorStorageMetadata") and len(parts[name]) > 1:
            value = Stored(value.dtype, tuple(entry.state["size"]), chunks=tuple(parts[name]))
            if sum(chunk.elements for _, chunk in value.chunks) != value.elements:
                raise ValueError(f"the parts of {name} do not fill it")
        *outer, last = (described.get("planner_data") or {}).get(name, [name])
        holder = content
        for step in outer:
            holder = holder.setdefault(step, {})
        holder[last] = value
    return Checkpoint(folder, "torch.distributed.checkpoint", simplified(content), [index, *files])
