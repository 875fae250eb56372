"""Saves a stage's checkpoint as a file that ends with its checksum, and loads checkpoints of any form."""

import functools
import hashlib
import io
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from stagewise.checkpoints import checksums, opening
from stagewise.checkpoints.checksums import COMMENT_LENGTH, NO_COMMENT, label
from stagewise.checkpoints.codec import decode
from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY, MERGED_KEY, StageEntry
from stagewise.store import atomic
from stagewise.tensor_files.distributed import read_by_name
from stagewise.tensor_files.reading import LazyTensor, read_tensor
from stagewise.tensor_files.stored_tensors import StoredTensor, dense_stride
from stagewise.tensor_files.torch_archives import read_zip
from stagewise.tensor_files.unpickling import simplified

_is_saving = ContextVar("is_saving", default=False)
# `torch.load` fails if a tensor's saved device is unavailable, so record every tensor as being on the CPU.
torch.serialization.register_package(1, lambda storage: "cpu" if _is_saving.get() else None, lambda storage, tag: None)
_LARGE_ENTRIES = ("state_dict", EMA_KEY, MERGED_KEY, "optimizer_states")


@contextmanager
def as_if_on_cpu() -> Iterator[None]:
    """Context in which `torch.save` writes a file that loads without a GPU, copying one tensor at a time."""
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


def save_checkpoint(
    checkpoint: dict[str, Any], path: Path, *, keep: bool = False, write: Callable[[Any, Any], None] | None = None
) -> None:
    """Write the file atomically. Its zip comment holds the step, `keep` and the checksum."""
    start = label(checkpoint["global_step"], keep)
    with atomic.replacing(path) as temporary, temporary.open("wb") as file, as_if_on_cpu():
        writer = _HashingWriter(file)
        (write or torch.save)(checkpoint, writer)  # type: ignore[arg-type]
        if writer.error:
            raise writer.error
        writer.hash.update(start)
        file.seek(-len(NO_COMMENT), os.SEEK_END)
        file.write(COMMENT_LENGTH + start + writer.hash.hexdigest().encode())


def load_checkpoint(path: Path, *, lazily: bool = False, lazy_optimizers: bool = False) -> dict[str, Any]:
    """Load an already verified checkpoint, memory-mapped. Use `lazily` if the tensors may not fit in memory."""
    lazy_entries = _LARGE_ENTRIES if lazily else ("optimizer_states",) if lazy_optimizers else ()
    make_lazy, read = functools.cache(LazyTensor), functools.cache(read_tensor)  # keeps weights tied

    def read_file(file: Path) -> dict[str, Any]:
        loaded = _mapped(file)
        if lazy_entries:  # a mapped file would stay in memory once it has been read
            stored = simplified(read_zip(file))
            for key in loaded.keys() & lazy_entries:
                loaded[key] = _with_lazy_tensors(loaded[key], stored[key], make_lazy)
        return loaded

    def make_tensor(name: str, stored: StoredTensor) -> Tensor:
        return make_lazy(stored) if lazily or name.startswith(lazy_entries) else read(stored)

    checkpoint = _joined(path, make_tensor) if path.is_dir() else read_file(path)
    opening.complete(checkpoint, path, read_file)
    return checkpoint


def load_entry(path: Path) -> StageEntry:
    return StageEntry.read(decode(load_checkpoint(path, lazily=path.is_dir())[ENTRY_KEY]))


def _mapped(file: Path) -> dict[str, Any]:
    checkpoint: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return checkpoint


def _joined(folder: Path, make_tensor: Any) -> dict[str, Any]:
    shards, _ = read_by_name(folder)
    return dict(opening.with_shards(_mapped(folder / opening.OUTLINE), lambda name: make_tensor(name, shards[name])))


def _with_lazy_tensors(loaded: Any, stored: Any, make_tensor: Any) -> Any:
    """Replace the tensors in `loaded` with lazy ones. `stored` is the same value, as `read_zip` reads it."""
    if type(loaded) is Tensor and loaded.ndim and isinstance(stored, StoredTensor):
        return make_tensor(stored)
    if isinstance(loaded, dict | list) and isinstance(stored, dict | list):
        for key in loaded if isinstance(loaded, dict) else range(len(loaded)):
            if not str(key).endswith("_extra_state"):  # a module may keep its extra state without copying it
                loaded[key] = _with_lazy_tensors(loaded[key], stored[key], make_tensor)
    return loaded


def join_shards(folder: Path, path: Path) -> None:
    """Write the folder's checkpoint as one file, with one tensor in memory at a time."""
    make_lazy = functools.cache(LazyTensor)
    checkpoint = _joined(folder, lambda name, stored: make_lazy(stored))
    save_checkpoint(checkpoint, path, keep=checksums.read_trailer(folder).keep, write=_save_piecewise)


class _Pickler(pickle.Pickler):
    """Pickles like `torch.save`, which would need all tensors in memory at once."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.records: dict[Any, str] = {}  # maps a storage or StoredTensor to its name in the archive

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return NotImplemented
        stored = value.stored
        stride = stored.stride if stored.blob else dense_stride(stored.shape)
        rebuild = torch._utils._rebuild_tensor_v3  # noqa: SLF001
        return rebuild, (stored, 0, stored.shape, stride, False, OrderedDict(), value.dtype)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, StoredTensor):
            return "storage", torch.UntypedStorage, self._name(value), "cpu", value.size
        if isinstance(value, torch.TypedStorage):
            kind = getattr(torch, value._pickle_storage_type())  # noqa: SLF001
            return "storage", kind, self._name(value._untyped_storage), "cpu", value._size()  # noqa: SLF001
        if isinstance(value, torch.UntypedStorage):
            return "storage", torch.UntypedStorage, self._name(value), "cpu", value.nbytes()
        return None

    def _name(self, record: Any) -> str:
        return self.records.setdefault(record, str(len(self.records)))


def _save_piecewise(checkpoint: dict[str, Any], file: BinaryIO) -> None:
    described = io.BytesIO()
    pickler = _Pickler(described)
    pickler.dump(checkpoint)
    archive: Any = torch.PyTorchFileWriter(file)
    archive.write_record("data.pkl", described.getvalue(), described.tell())
    archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
    for record, name in pickler.records.items():
        storage = read_tensor(record).untyped_storage() if isinstance(record, StoredTensor) else record
        archive.write_record(f"data/{name}", storage, storage.nbytes())
    archive.write_end_of_file()
