"""Reads what `torch.save` writes: a zip archive, or the legacy sequence of pickles."""

import io
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, cast

from stagewise.tensor_files.stored_tensors import DTYPES, Blob, UnreadableCheckpoint
from stagewise.tensor_files.unpickling import Storage, storage_dtype, unpickle

MAX_PICKLE_BYTES = 1 << 30
ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read_zip(path: Path, start: int = 0, size: int | None = None) -> Any:
    """`start` and `size` are for an archive within a larger file."""
    with path.open("rb") as file:
        window = file if size is None else cast(IO[bytes], _Window(file, start, size))
        try:
            archive = zipfile.ZipFile(window)
        except zipfile.BadZipFile:
            raise UnreadableCheckpoint(
                f"{path} is cut off: the end of its zip archive is missing. Copy it again."
            ) from None
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries or "constants.pkl" in entries:
            kind = "a TorchScript program" if "constants.pkl" in entries else "a zip archive of something else"
            raise UnreadableCheckpoint(f"{path} is {kind}, not a checkpoint from torch.save.")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(3) == b"big":
            raise UnreadableCheckpoint(f"{path} was saved on a big-endian machine, which is not supported.")
        if entries["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise UnreadableCheckpoint(f"{path} holds more than the limit of 1 GiB beside its tensors.")
        end = window.seek(0, io.SEEK_END)
        blobs: dict[str, Blob] = {}

        def storage(reference: Any) -> Storage:
            _, kind, key, _, _ = reference
            if key not in blobs:
                entry = entries[f"data/{key}"]
                begins = _data_offset(window, entry)
                has_wrong_size = not entry.compress_type and entry.compress_size != entry.file_size
                if begins + entry.compress_size > end or has_wrong_size:
                    raise ValueError("a tensor reaches beyond its end")
                member = entry.filename if entry.compress_type else None
                blobs[key] = Blob(path, start + begins, entry.file_size, member)
            return Storage(blobs[key], storage_dtype(kind))

        return unpickle(io.BytesIO(archive.read(entries["data.pkl"])), storage)


def _data_offset(archive: IO[bytes], entry: zipfile.ZipInfo) -> int:
    """Return where a member's data starts. Its 30-byte header ends with the lengths of its name and extra field."""
    archive.seek(entry.header_offset + 26)
    return entry.header_offset + 30 + sum(struct.unpack("<HH", archive.read(4)))


def read_legacy(path: Path) -> Any:
    """Read the legacy format: the pickles, and then the storages, each preceded by an 8-byte length."""
    storages: dict[str, Storage] = {}

    def storage(reference: Any) -> Storage:
        _, kind, key, _, count, view = reference
        dtype = storage_dtype(kind)
        if dtype is None or view is not None:
            raise ValueError("it holds a kind of storage that is not supported")
        return storages.setdefault(key, Storage(Blob(path, -1, count * DTYPES[dtype].size), dtype))

    with path.open("rb") as file:
        window = cast(IO[bytes], _Window(file, 0, path.stat().st_size))
        for _ in ("magic number", "protocol", "system"):
            unpickle(window)
        content = unpickle(window, storage)
        keys = unpickle(window)
        position = window.tell()
    for key in keys:
        storages[key].blob.start = position + 8
        position += 8 + storages[key].blob.size
    if position > path.stat().st_size or any(listed.blob.start < 0 for listed in storages.values()):
        raise UnreadableCheckpoint(f"{path} is cut off: it ends before its tensors do. Copy it again.")
    return content


class _Window:
    """A file-like view of part of a file. Reads are capped at its end."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self.file = file
        self.start = start
        self.size = size
        file.seek(start)

    def tell(self) -> int:
        return self.file.tell() - self.start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self.size}[whence]
        return self.file.seek(self.start + max(0, origin + offset)) - self.start

    def seekable(self) -> bool:
        return True

    def read(self, count: int = -1) -> bytes:
        left = max(0, self.size - self.tell())
        return self.file.read(left if count < 0 else min(count, left))

    def readline(self) -> bytes:
        return self.file.readline(max(0, self.size - self.tell()))
