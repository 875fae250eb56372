"""Reads stored tensors into memory, eagerly or lazily, so that a checkpoint need not fit in memory."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stagewise.nested import tree_map
from stagewise.tensor_files.stored_tensors import DTYPES, StoredTensor, UnreadableCheckpoint

_aten = torch.ops.aten
_ONLY_READING = (_aten.copy_.default, _aten.clone.default, _aten._to_copy.default, _aten.equal.default)  # noqa: SLF001


def read_tensor(stored: StoredTensor) -> torch.Tensor:
    """Read a tensor from its file, or put it together from its chunks."""
    dtype, size = getattr(torch, stored.dtype), DTYPES[stored.dtype].size
    if stored.blob is None or not stored.elements:
        whole = torch.empty(stored.shape, dtype=dtype)
        for corner, chunk in stored.chunks:
            whole[tuple(slice(at, at + n) for at, n in zip(corner, chunk.shape, strict=True))] = read_tensor(chunk)
        return whole
    data = torch.empty(stored.span * size, dtype=torch.uint8)
    try:
        with stored.blob.opened(stored.offset * size) as file:
            if file.readinto(data.numpy().data) != len(data):  # type: ignore[attr-defined]
                raise EOFError("it is cut off")
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableCheckpoint(f"{stored.blob.path} cannot be read: {error}.") from None
    tensor = data.view(dtype).as_strided(stored.shape, stored.stride)
    tensor = tensor.conj_physical() if "conj" in stored.flips else tensor
    return -tensor if "neg" in stored.flips else tensor


def read_rows(stored: StoredTensor, start: int, stop: int) -> torch.Tensor:
    """Read `tensor[start:stop]`, and no more."""
    shape = (stop - start, *stored.shape[1:])
    if stored.blob:
        return read_tensor(replace(stored, shape=shape, offset=stored.offset + start * stored.stride[0]))
    rows = torch.empty(shape, dtype=getattr(torch, stored.dtype))
    for (first, *corner), chunk in stored.chunks:
        begin, end = max(start, first), min(stop, first + chunk.shape[0])
        if begin < end:
            others = (slice(at, at + size) for at, size in zip(corner, chunk.shape[1:], strict=True))
            rows[begin - start : end - start, *others] = read_rows(chunk, begin - first, end - first)
    return rows


def read_all(content: Any) -> Any:
    """Return a copy of the content with every `StoredTensor` read into memory."""
    return tree_map(lambda leaf: read_tensor(leaf) if isinstance(leaf, StoredTensor) else leaf, content)


def bytes_of(stored: StoredTensor, dtype: str) -> memoryview:
    """The tensor's values in `dtype`, as safetensors stores them."""
    flat = read_tensor(stored).to(getattr(torch, dtype)).reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().data


class LazyTensor(Tensor):
    """A tensor read on demand. Copying from it caches nothing; any other use caches its values, which may change."""

    stored: StoredTensor
    kept: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, stored: StoredTensor, kept: Tensor | None = None) -> "LazyTensor":
        tensor: LazyTensor = cls._make_wrapper_subclass(cls, stored.shape, dtype=getattr(torch, stored.dtype))
        tensor.stored, tensor.kept = stored, kept
        return tensor

    def read(self) -> Tensor:
        return read_tensor(self.stored) if self.kept is None else self.kept

    def rows(self, start: int, stop: int) -> Tensor:
        return read_rows(self.stored, start, stop) if self.kept is None else self.kept[start:stop]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return LazyTensor(self.stored) if self.kept is None else self.kept.clone()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is _aten.detach.default:
            return LazyTensor(args[0].stored, args[0].kept)

        def values_of(value: Any) -> Any:
            if not isinstance(value, LazyTensor):
                return value
            is_target = function is _aten.copy_.default and value is args[0]
            if is_target or function not in _ONLY_READING:
                value.kept = value.read()
            return value.read()

        return function(*tree_map(values_of, args), **tree_map(values_of, kwargs or {}))
