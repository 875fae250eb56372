"""A copy of a checkpoint that training cannot change, in buffers that are kept from one save to the next."""

import copy
from typing import Any

import torch
from torch import Tensor


class Snapshots:
    """Each snapshot overwrites the one before."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []

    def take(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        copies: dict[Any, Tensor] = {}

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                copied = copy.copy(value)  # with its class and attributes
                for key, item in value.items():
                    copied[key] = visit(item)
                return copied
            if type(value) in (list, tuple):
                return type(value)(visit(item) for item in value)
            if not isinstance(value, Tensor):
                return value
            if value.layout != torch.strided or value.is_quantized or type(value) not in (Tensor, torch.nn.Parameter):
                return copy.deepcopy(value)
            identity = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()  # tied ones stay one
            if identity not in copies:
                copies[identity] = self._buffer(len(copies), value).copy_(value.detach(), non_blocking=True)
            return copies[identity]

        snapshot: dict[str, Any] = visit(checkpoint)
        del self.buffers[len(copies) :]
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return snapshot

    def _buffer(self, number: int, like: Tensor) -> Tensor:
        kept = self.buffers[number : number + 1]
        if not kept or (kept[0].shape, kept[0].dtype) != (like.shape, like.dtype):
            self.buffers[number : number + 1] = [torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)]
        return self.buffers[number]
