"""Checkpoint files that carry their own step and checksum.

A file from `torch.save` is a zip archive. The step and checksum are in a trailer, the archive's comment, so other
readers ignore them, and there is no second file to keep in sync. A sharded checkpoint's folder has a file that lists
the other files' checksums, and ends with the same trailer.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.file_digests import file_digest
from stagewise.store import atomic
from stagewise.store.folders import StageFolder

_TRAILER = re.compile(rb"(stagewise 1 step=(\d{19}) keep=([01]) sha256=)([0-9a-f]{64})")
NO_COMMENT = b"\0\0"  # the last field of a zip archive is the length of its comment
_BLOCK = 1 << 22
LISTING = "checksums"


def label(step: int, keep: bool) -> bytes:
    return f"stagewise 1 step={step:019d} keep={keep:d} sha256=".encode()


_TRAILER_LENGTH = len(label(0, False)) + 64
COMMENT_LENGTH = _TRAILER_LENGTH.to_bytes(2, "little")


class DamagedCheckpoint(StagewiseError):
    """A stage's checkpoint that is truncated or does not match its checksum."""


@dataclass(frozen=True)
class ChecksumTrailer:
    """The contents of the zip comment at the end of a checkpoint."""

    step: int
    keep: bool
    checksum: str


def write_folder_checksums(folder: Path, step: int, keep: bool, digests: Mapping[str, str]) -> None:
    """Write the folder's checksum file. `digests` maps each file's name to its SHA-256."""
    listing = "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())).encode()
    checksum = hashlib.sha256(listing + NO_COMMENT + label(step, keep)).hexdigest()
    with atomic.replacing(folder / LISTING) as temporary:
        temporary.write_bytes(listing + COMMENT_LENGTH + label(step, keep) + checksum.encode())


def _listing_of(folder: Path) -> Path:
    if not (folder / LISTING).exists():
        raise DamagedCheckpoint(f"{folder} is incomplete: it lacks its checksums.")
    return folder / LISTING


def digests_in(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file of a sharded checkpoint, as its checksum file lists them."""
    lines = _listing_of(folder).read_bytes()[: -_TRAILER_LENGTH - 2].decode().splitlines()
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def _verify_folder(folder: Path) -> ChecksumTrailer:
    trailer = verify(_listing_of(folder))
    for name, digest in digests_in(folder).items():
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder} is incomplete: it lacks {name}.")
        if file_digest(folder / name) != digest:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} does not match its checksum.")
    return trailer


def read_trailer(path: Path) -> ChecksumTrailer:
    if path.is_dir():
        return read_trailer(_listing_of(path))
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - _TRAILER_LENGTH - 2))
        tail = file.read()
    match = _TRAILER.fullmatch(tail[2:])
    if match is None or tail[:2] != COMMENT_LENGTH:
        raise DamagedCheckpoint(f"{path} is cut off or damaged: it does not end with its checksum.")
    return ChecksumTrailer(int(match[2]), match[3] == b"1", match[4].decode())


class CheckpointHash:
    """Takes a checkpoint's `size` bytes in blocks, as a hashlib object does."""

    def __init__(self, size: int) -> None:
        self.left = max(0, size - _TRAILER_LENGTH - 2)  # before the trailer
        self.hash = hashlib.sha256()
        self.tail = b""

    def update(self, block: bytes | memoryview) -> None:
        view, count = memoryview(block), min(self.left, len(block))
        self.hash.update(view[:count])
        self.tail += view[count:]
        self.left -= count

    def hexdigest(self) -> str:
        """Return the checksum, or an empty string if the trailer has a different one."""
        match = _TRAILER.fullmatch(self.tail[2:])
        if match is None or self.tail[:2] != COMMENT_LENGTH:
            return ""
        checksum = self.hash.copy()
        checksum.update(NO_COMMENT + match[1])
        return checksum.hexdigest() if checksum.hexdigest() == match[4].decode() else ""


def verify(path: Path) -> ChecksumTrailer:
    if path.is_dir():
        return _verify_folder(path)
    trailer, checksum = read_trailer(path), CheckpointHash(path.stat().st_size)
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum.update(block)
    if checksum.hexdigest() != trailer.checksum:
        raise DamagedCheckpoint(f"{path} is damaged: its contents do not match its checksum.")
    return trailer


def has_checksum(path: Path) -> bool:
    try:
        return path.exists() and bool(read_trailer(path))
    except DamagedCheckpoint:
        return False


def verified_result(folder: StageFolder) -> Path:
    """Verify a finished stage's checkpoint, and return its path."""
    atomic.refresh_listing(folder.path)
    path = folder.final_checkpoint()
    if path is None:
        raise StagewiseError(f"{folder.checkpoint} is missing or unfinished. Run the same command again.")
    try:
        verify(path)
    except DamagedCheckpoint as error:
        raise StagewiseError(f"{error} Restore it from a backup, or train its stage again with --forcerun.") from None
    return path


def verify_if_checksummed(path: Path) -> None:
    """Verify any checkpoint that has a checksum. A file in a sharded checkpoint is verified with its folder."""
    if has_checksum(path) or (path / LISTING).is_file():
        verify(path)
    elif (path.parent / LISTING).is_file() and has_checksum(path.parent):
        verify(path.parent)
