"""Checkpoint files that carry their own step and checksum.

A file from `torch.save` is a zip archive. The seal is the archive's comment, so every reader of
checkpoints ignores it, and no second file can get out of step with the first.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from stagewise.errors import StagewiseError
from stagewise.store import atomic

_SEAL = re.compile(rb"(stagewise 1 step=(\d{19}) keep=([01]) sha256=)([0-9a-f]{64})")
_NO_COMMENT = b"\0\0"  # the last field of a zip archive is the length of its comment
_BLOCK = 1 << 22


def _label(step: int, keep: bool) -> bytes:
    return f"stagewise 1 step={step:019d} keep={keep:d} sha256=".encode()


_SEAL_LENGTH = len(_label(0, False)) + 64
_COMMENT_LENGTH = _SEAL_LENGTH.to_bytes(2, "little")


class DamagedCheckpoint(StagewiseError):
    pass


@dataclass(frozen=True)
class Seal:
    step: int
    keep: bool
    checksum: str


class _HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.hash = hashlib.sha256()
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        # torch would replace this error with an assertion of its own, or abort while unwinding.
        if self.error is None:
            try:
                self.file.write(data)
                self.hash.update(data)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def save(checkpoint: dict[str, Any], path: Path, *, keep: bool = False) -> None:
    label = _label(checkpoint["global_step"], keep)
    with atomic.replacing(path) as temporary, temporary.open("wb") as file:
        writer = _HashingWriter(file)
        torch.save(checkpoint, writer)  # type: ignore[arg-type]
        if writer.error:
            raise writer.error
        writer.hash.update(label)
        file.seek(-len(_NO_COMMENT), 2)
        file.write(_COMMENT_LENGTH + label + writer.hash.hexdigest().encode())


def read_seal(path: Path) -> Seal:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - _SEAL_LENGTH - 2))
        tail = file.read()
    match = _SEAL.fullmatch(tail[2:])
    if match is None or tail[:2] != _COMMENT_LENGTH:
        raise DamagedCheckpoint(f"{path} is cut off or damaged: it does not end with its checksum.")
    return Seal(int(match[2]), match[3] == b"1", match[4].decode())


def verify(path: Path) -> Seal:
    seal = read_seal(path)
    checksum = hashlib.sha256()
    left = path.stat().st_size - _SEAL_LENGTH - 2
    with path.open("rb") as file:
        while left and (block := file.read(min(left, _BLOCK))):
            checksum.update(block)
            left -= len(block)
    checksum.update(_NO_COMMENT + _label(seal.step, seal.keep))
    if checksum.hexdigest() != seal.checksum:
        raise DamagedCheckpoint(f"{path} is damaged: its contents do not match its checksum.")
    return seal


def load(path: Path) -> dict[str, Any]:
    """Open a verified checkpoint. Tensors are read from the file as they are used."""
    checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return checkpoint
