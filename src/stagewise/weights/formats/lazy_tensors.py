"""Tensors that are read from their file only when they are used, so that a checkpoint need not fit in memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.nested import tree_map
from stagewise.weights.formats.stored_tensors import StoredTensor
from stagewise.weights.formats.tensor_reader import read_rows, read_tensor

_aten = torch.ops.aten
_ONLY_READING = (_aten.copy_.default, _aten.clone.default, _aten._to_copy.default, _aten.equal.default)  # noqa: SLF001


class LazyTensor(Tensor):
    """Copying from it leaves nothing in memory. After any other use it keeps its values, which may be changed."""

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
