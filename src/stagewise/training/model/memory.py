"""Keeps a large model out of main memory.

With `trainer.build_on_disk`, its constructor runs unchanged, but its large tensors are backed by temporary files.
"""

import ctypes
import mmap
import os
import platform
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError
from stagewise.nested import tree_leaves

_SMALLEST_BYTES = 1 << 18
_PREFIX = "stagewise-weights-"
_WITHOUT_VALUES = ("empty", "empty_like", "empty_strided", "new_empty")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's


def release_freed_memory() -> None:
    """Make glibc return the memory of large tensors to the system when they are freed.

    By default it keeps that memory, which then fragments. Under fsdp, this would cancel all that sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 25)


def building_memory(settings: Settings) -> AbstractContextManager[Any]:
    """Return the context in which to create or load the whole model's weights."""
    return _OnDisk() if settings.trainer.build_on_disk else nullcontext()  # type: ignore[no-untyped-call]


class _OnDisk(TorchDispatchMode):
    """Moves each large new tensor into a memory-mapped file, and releases its pages after each use."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        is_new = not any(returned.alias_info for returned in function._schema.returns)  # noqa: SLF001
        if is_new and _is_plain(output) and output.untyped_storage().nbytes() >= _SMALLEST_BYTES:
            mapped = _mapped_like(output)
            output = mapped if function.overloadpacket.__name__ in _WITHOUT_VALUES else _copied(output, mapped)
        for tensor in filter(_is_plain, tree_leaves([args, kwargs or {}, output])):
            _release(tensor.untyped_storage())
        return output


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided


def _mapped_like(tensor: Tensor) -> Tensor:
    """Return a file-backed tensor like this one. The file is already unlinked, so not even a kill leaves it behind."""
    size = tensor.untyped_storage().nbytes()
    with tempfile.NamedTemporaryFile(prefix=_PREFIX) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise StagewiseError(
                f"trainer.build_on_disk cannot write to {tempfile.gettempdir()}: {error.strerror}. Each process needs "
                "room for the whole model's weights there. Set TMPDIR to use another folder."
            ) from None
        storage: Any = torch.UntypedStorage.from_file(file.name, True, size)
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _copied(tensor: Tensor, mapped: Tensor) -> Tensor:
    mapped.untyped_storage().copy_(tensor.untyped_storage())
    return mapped


def _release(storage: torch.UntypedStorage) -> None:
    """Release the pages of a file-backed storage. The values stay in the file."""
    if _PREFIX in (storage.filename or ""):
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED
        )
