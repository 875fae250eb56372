"""Reads the header of a safetensors file."""

import json
from pathlib import Path
from typing import Any

from stagewise.tensor_files.stored_tensors import (
    DTYPES,
    Blob,
    StoredTensor,
    UnreadableCheckpoint,
    check_numbers,
    dense_stride,
)
from stagewise.tensor_files.unpickling import InertObject

MAX_HEADER_BYTES = 100_000_000
_BY_CODE = {dtype.code: name for name, dtype in DTYPES.items()}


def read_safetensors(path: Path, start: int = 0) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors and the metadata. `start` is for safetensors within a larger file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(start)
        length = int.from_bytes(file.read(8), "little")
        data_start = start + 8 + length
        if length > MAX_HEADER_BYTES or data_start > size:
            raise EOFError
        header = json.loads(file.read(length))
    metadata = {str(key): str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
    tensors: dict[str, Any] = {}
    for key, entry in header.items():
        begin, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        if data_start + end > size:
            raise UnreadableCheckpoint(f"{path} is cut off: it ends before its tensors do. Copy it again.")
        if entry["dtype"] not in _BY_CODE:
            tensors[key] = InertObject(f"tensor of the type {entry['dtype']}")
            continue
        check_numbers(shape, begin, end)
        blob = Blob(path, data_start + begin, end - begin)
        tensors[key] = StoredTensor(_BY_CODE[entry["dtype"]], shape, dense_stride(shape), 0, blob)
        if tensors[key].size != blob.size:
            raise ValueError(f"{key} does not fill its data")
    # safetensors' save_model notes the other names of tied weights here.
    tied = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors and "." in name}
    return {**tied, **tensors}, metadata
