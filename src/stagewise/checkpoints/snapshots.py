"""A copy of a checkpoint that training cannot change, in buffers that are kept from one save to the next."""

import copy
from typing import Any

import torch
from torch import Tensor

from stagewise import devices
from stagewise.nested import tree_map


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

        devices.wait()  # as another stream may still be writing to the tensors
        snapshot: dict[str, Any] = tree_map(copy_leaf, checkpoint)
        del self.buffers[len(copies) :]
        devices.wait()
        return snapshot

    def _buffer(self, number: int, like: Tensor) -> Tensor:
        """The buffer that the last snapshot used at this place, or a new one if that does not fit."""
        if number == len(self.buffers):
            self.buffers.append(devices.host_buffer(like))
        elif self.buffers[number].shape != like.shape or self.buffers[number].dtype != like.dtype:
            self.buffers[number] = devices.host_buffer(like)
        return self.buffers[number]
