"""Reads `torch.distributed.checkpoint` folders, in which each tensor may be stored in several chunks."""

import functools
import io
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from stagewise.errors import some_of
from stagewise.tensor_files import torch_archives
from stagewise.tensor_files.safetensors_reader import read_safetensors
from stagewise.tensor_files.stored_tensors import StoredTensor, UnreadableCheckpoint
from stagewise.tensor_files.unpickling import simplified, unpickle

_INDEX = ".metadata"
_SHARD_FILES = "shard-*-model-*-of-*.safetensors"  # from the Hugging Face writer, which writes no index
_SHARDING_INFO = "DCP_SHARDING_INFO"

Chunk = tuple[tuple[int, ...], Any]  # the chunk's offset in the full tensor, and its data


def is_distributed(folder: Path) -> bool:
    return (folder / _INDEX).exists() or any(folder.glob(_SHARD_FILES))


def files_beside(index: Path, names: list[str]) -> list[Path]:
    """Return the paths of an index's shards, or raise if any is missing."""
    if missing := [name for name in names if Path(name).name != name or not index.with_name(name).is_file()]:
        raise UnreadableCheckpoint(
            f"{index.parent} lacks {len(missing)} of its {len(names)} shards: {some_of(missing)}."
        )
    return [index.with_name(name) for name in names]


def read_distributed(folder: Path) -> tuple[Any, list[Path]]:
    return _read_indexed(folder) if (folder / _INDEX).exists() else _read_shard_files(folder)


def _read_metadata(folder: Path) -> Any:
    return unpickle(io.BytesIO((folder / _INDEX).read_bytes())).state


def _read_indexed(folder: Path) -> tuple[Any, list[Path]]:
    described = _read_metadata(folder)
    by_name, files = _entries(folder, described)
    content: dict[str, Any] = {}
    for name, value in by_name.items():
        *outer, last = (described.get("planner_data") or {}).get(name, [name])
        container = content
        for outer_key in outer:
            container = container.setdefault(outer_key, {})
        container[last] = value
    return simplified(content), files


def read_by_name(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """Read a folder that has an index. Return its entries by dotted name, and its files."""
    return _entries(folder, _read_metadata(folder))


def _entries(folder: Path, described: Any) -> tuple[dict[str, Any], list[Path]]:
    index = folder / _INDEX
    locations = [(key.state, location.state) for key, location in described["storage_data"].items()]
    files = files_beside(index, sorted({location["relative_path"] for _, location in locations}))
    safetensors_at = functools.cache(read_safetensors)  # all of a file's tensors share one header
    parts: dict[str, list[Chunk]] = defaultdict(list)
    for key, location in locations:
        file = folder / location["relative_path"]
        if location["offset"] + location["length"] > file.stat().st_size:
            raise UnreadableCheckpoint(f"{file} is cut off. Copy it again.")
        if _starts_zip(file, location["offset"]):
            part = torch_archives.read_zip(file, location["offset"], location["length"])
        else:
            tensors, _ = safetensors_at(file, location["offset"])
            part = tensors[key["fqn"]]
        parts[key["fqn"]].append((tuple(key.get("offset") or ()), part))
    content: dict[str, Any] = {}
    for name, entry in described["state_dict_metadata"].items():
        value = parts[name][0][1]
        if entry.kind.endswith(".TensorStorageMetadata") and len(parts[name]) > 1:
            value = _joined(name, parts[name], tuple(entry.state["size"]))
        content[name] = value
    return content, [index, *files]


def _starts_zip(path: Path, offset: int) -> bool:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(4) == torch_archives.ZIP_MAGIC


def _read_shard_files(folder: Path) -> tuple[Any, list[Path]]:
    files = sorted(folder.glob(_SHARD_FILES))
    parts: dict[str, list[Chunk]] = defaultdict(list)
    for file in files:
        tensors, metadata = read_safetensors(file)
        for name, described in json.loads(metadata[_SHARDING_INFO]).items():
            parts[name].append((tuple(described["saved_offsets"]), tensors[name]))
    content = {}
    for name, chunks in parts.items():
        ends = [[start + size for start, size in zip(corner, part.shape, strict=True)] for corner, part in chunks]
        content[name] = _joined(name, chunks, tuple(map(max, zip(*ends, strict=True))))
    return content, files


def _joined(name: str, parts: list[Chunk], shape: tuple[int, ...]) -> StoredTensor:
    """Combine chunks into one stored tensor."""
    whole = StoredTensor(parts[0][1].dtype, shape, chunks=tuple(parts))
    if sum(part.elements for _, part in parts) != whole.elements:
        raise ValueError(f"the parts of {name} do not fill it")
    return whole
