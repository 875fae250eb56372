"""A copy of a checkpoint that training cannot change, in buffers that are kept from one save to the next."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor

from stagewise.nested import tree_map

_SMALL_BYTES = 1 << 20


class Snapshots:
    """Takes the copies. Each one overwrites the one before."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []

    def take(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        copies: dict[Any, Tensor] = {}

        def copy_leaf(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.layout != torch.strided or value.is_quantized or type(value) not in (Tensor, torch.nn.Parameter):
                return copy.deepcopy(value)
            identity = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()  # tied ones stay one
            if identity not in copies:
                copies[identity] = self._buffer(len(copies), value).copy_(value.detach(), non_blocking=True)
            return copies[identity]

        _wait_for_device()  # as another stream may still be writing to the tensors
        snapshot: dict[str, Any] = tree_map(copy_leaf, checkpoint)
        del self.buffers[len(copies) :]
        _wait_for_device()
        return snapshot

    def _buffer(self, number: int, like: Tensor) -> Tensor:
        """The buffer that the last snapshot used at this place, or a new one if that does not fit."""
        if number == len(self.buffers):
            self.buffers.append(_new_buffer(like))
        elif self.buffers[number].shape != like.shape or self.buffers[number].dtype != like.dtype:
            self.buffers[number] = _new_buffer(like)
        return self.buffers[number]


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _new_buffer(like: Tensor) -> Tensor:
    """For a GPU's tensor it is pinned. PyTorch's own pinned memory rounds each size up to a power of two."""
    if not like.is_cuda or like.nbytes < _SMALL_BYTES:
        return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
    buffer = torch.empty_like(like, device="cpu")
    storage, runtime = buffer.untyped_storage(), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), 0))
    weakref.finalize(buffer, lambda: runtime.cudaHostUnregister(storage.data_ptr()))  # the storage lives until then
    return buffer
