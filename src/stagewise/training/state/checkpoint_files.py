"""Opens a stage's checkpoint, be it a file or a folder of shares, and joins the shares into a file."""

import functools
import io
import pickle
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from stagewise.checkpoints import checksums, frozen_weights, single_file
from stagewise.checkpoints.codec import decode
from stagewise.checkpoints.outlines import OUTLINE, name_of_share
from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY, MERGED_KEY, StageEntry
from stagewise.nested import tree_map
from stagewise.weights.formats.detection import open_checkpoint
from stagewise.weights.formats.distributed import read_by_name
from stagewise.weights.formats.lazy_tensors import LazyTensor
from stagewise.weights.formats.stored_tensors import StoredTensor, dense_stride
from stagewise.weights.formats.tensor_reader import read_tensor

_LARGE_ENTRIES = ("state_dict", EMA_KEY, MERGED_KEY, "optimizer_states")


def load_checkpoint(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """Open a verified checkpoint. `lazily` is for a process that cannot hold all of it."""
    make_tensor = functools.cache(LazyTensor if lazily else read_tensor)  # tied weights stay one
    if path.is_dir():
        checkpoint = _filled_outline(path, make_tensor)
        frozen_weights.fill_in(checkpoint, path, single_file.load)
        return checkpoint
    checkpoint = single_file.load(path)
    if lazily:  # a mapped file would stay in memory once it has been read
        stored = open_checkpoint(path).content
        for key in checkpoint.keys() & _LARGE_ENTRIES:
            checkpoint[key] = _with_lazy_tensors(checkpoint[key], stored[key], make_tensor)
    return checkpoint


def load_entry(path: Path) -> StageEntry:
    return StageEntry.read(decode(load_checkpoint(path, lazily=True)[ENTRY_KEY]))


def _filled_outline(folder: Path, make_tensor: Any) -> dict[str, Any]:
    shares, _ = read_by_name(folder)
    outline = torch.load(folder / OUTLINE, map_location="cpu", weights_only=True, mmap=True)
    filled: dict[str, Any] = tree_map(
        lambda value: make_tensor(shares[name]) if (name := name_of_share(value)) else value, outline
    )
    return filled


def _with_lazy_tensors(loaded: Any, stored: Any, make_tensor: Any) -> Any:
    """`stored` is the same value as our own reader gives it."""
    if type(loaded) is Tensor and loaded.ndim and isinstance(stored, StoredTensor):
        return make_tensor(stored)
    if isinstance(loaded, dict | list) and isinstance(stored, dict | list):
        for key in loaded if isinstance(loaded, dict) else range(len(loaded)):
            if not str(key).endswith("_extra_state"):  # which a module may keep as it is
                loaded[key] = _with_lazy_tensors(loaded[key], stored[key], make_tensor)
    return loaded


def join_shares(folder: Path, path: Path) -> None:
    """Write the folder's checkpoint as one file, with one tensor in memory at a time."""
    checkpoint = _filled_outline(folder, functools.cache(LazyTensor))
    single_file.save(checkpoint, path, keep=checksums.read_seal(folder).keep, write=_save_piecewise)


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does. That one would want all tensors in memory at once."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.records: dict[Any, str] = {}  # by a storage or a StoredTensor, the name of its file in the archive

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
