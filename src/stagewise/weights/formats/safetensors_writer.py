"""Writes safetensors straight from the source's file, as the library's writer needs all tensors in memory."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from stagewise.errors import StagewiseError
from stagewise.store import atomic
from stagewise.tensor_files.stored_tensors import DTYPES, StoredTensor, UnreadableCheckpoint
from stagewise.terminal import progress

MODEL = "model.safetensors"
INDEX = "model.safetensors.index.json"
_BLOCK = 1 << 23


def _cast(tensor: StoredTensor, dtype: str | None) -> StoredTensor:
    """Return the tensor's description as it will be written. Integers and booleans keep their dtype."""
    return replace(tensor, dtype=dtype) if dtype and "float" in tensor.dtype else tensor


def write_file(tensors: Mapping[str, StoredTensor], path: Path, metadata: Mapping[str, str], dtype: str | None) -> None:
    """Write one file. Tied weights go under each of their names, so that a strict load succeeds."""
    written = {key: _cast(tensor, dtype) for key, tensor in tensors.items()}
    order = sorted(written, key=lambda key: (-DTYPES[written[key].dtype].size, key))  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key in order:
        tensor = written[key]
        if (code := DTYPES[tensor.dtype].code) is None:
            raise StagewiseError(f"{key} is {tensor.dtype}, which safetensors cannot hold.")
        header[key] = {"dtype": code, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic.replacing(path) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        with progress(f"Writing {path.name}", end) as advance:
            for key in order:
                _copy(tensors[key], written[key].dtype, file, advance)


def _copy(tensor: StoredTensor, dtype: str, file: BinaryIO, advance: Callable[[int], object]) -> None:
    """Append the tensor's bytes. If they need no conversion, they are copied without importing torch."""
    if not tensor.elements:
        return
    if tensor.blob and tensor.is_plain and dtype == tensor.dtype:
        with tensor.blob.opened(tensor.offset * DTYPES[dtype].size) as source:
            for done in range(0, tensor.size, _BLOCK):
                wanted = min(_BLOCK, tensor.size - done)
                block = source.read(wanted)
                if len(block) != wanted:
                    raise UnreadableCheckpoint(f"{tensor.blob.path} is cut off. Copy it again.")
                advance(file.write(block))
                atomic.start_syncing(file, wanted)
        return
    from stagewise.tensor_files.reading import bytes_of  # torch takes seconds to import

    for piece in _pieces(tensor):
        advance(file.write(bytes_of(piece, dtype)))


def _pieces(tensor: StoredTensor) -> Iterator[StoredTensor]:
    """Split a large tensor into pieces, so that casting it takes little memory."""
    if not tensor.is_plain:
        yield tensor
        return
    for start in range(0, tensor.elements, _BLOCK):
        yield replace(tensor, shape=(min(_BLOCK, tensor.elements - start),), stride=(1,), offset=tensor.offset + start)


def write_folder(
    tensors: Mapping[str, StoredTensor],
    folder: Path,
    metadata: Mapping[str, str],
    dtype: str | None,
    shard_bytes: int | None,
) -> None:
    """Write model.safetensors, or shards of at most `shard_bytes` with their index."""
    shards: list[dict[str, StoredTensor]] = [{}]
    filled = total = 0
    for key, tensor in tensors.items():
        size = _cast(tensor, dtype).size
        if shard_bytes and shards[-1] and filled + size > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = tensor
        filled += size
        total += size
    if len(shards) == 1:
        write_file(tensors, folder / MODEL, metadata, dtype)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_file(shard, folder / name, metadata, dtype)
        weight_map.update(dict.fromkeys(shard, name))
    atomic.write_text(
        folder / INDEX, json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    )
