"""Saves and loads a stage's own checkpoints, which end with their checksum."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import torch

from stagewise.checkpoints import frozen_weights
from stagewise.checkpoints.checksums import COMMENT_LENGTH, NO_COMMENT, label
from stagewise.store import atomic

_is_saving = ContextVar("is_saving", default=False)
# A file names the device of each tensor, and `torch.load` fails where there is none such. Ours all name the CPU.
torch.serialization.register_package(1, lambda storage: "cpu" if _is_saving.get() else None, lambda storage, tag: None)


@contextmanager
def as_if_on_cpu() -> Iterator[None]:
    """In here, `torch.save` writes a file that opens without a GPU. It copies one tensor at a time to the host."""
    token = _is_saving.set(True)
    try:
        yield
    finally:
        _is_saving.reset(token)


class _HashingWriter:
    """Hashes what `torch.save` writes, on its way to the file."""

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


def save(
    checkpoint: dict[str, Any], path: Path, *, keep: bool = False, write: Callable[[Any, Any], None] | None = None
) -> None:
    """Write the file whole or not at all. Its zip comment holds the step, `keep` and the checksum."""
    start = label(checkpoint["global_step"], keep)
    with atomic.replacing(path) as temporary, temporary.open("wb") as file, as_if_on_cpu():
        writer = _HashingWriter(file)
        (write or torch.save)(checkpoint, writer)  # type: ignore[arg-type]
        if writer.error:
            raise writer.error
        writer.hash.update(start)
        file.seek(-len(NO_COMMENT), os.SEEK_END)
        file.write(COMMENT_LENGTH + start + writer.hash.hexdigest().encode())


def load(path: Path) -> dict[str, Any]:
    """Open a verified checkpoint. Tensors are read from the file as they are used."""
    checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    frozen_weights.fill_in(checkpoint, path, load)
    return checkpoint
