"""Writes checkpoints in the background, from a copy of the state in buffers that are reused."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stagewise.nested import tree_map
from stagewise.runtime import devices


class StagingBuffers:
    """Reusable host buffers for snapshots of a checkpoint. Each snapshot overwrites the previous one."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []

    def take(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        copies: dict[Any, Tensor] = {}

        def copy_leaf(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.layout != torch.strided or value.is_quantized or type(value) not in (Tensor, torch.nn.Parameter):
                return copy.deepcopy(value)
            identity = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()  # keeps weights tied
            if identity not in copies:
                copies[identity] = self._buffer(len(copies), value).copy_(value.detach(), non_blocking=True)
            return copies[identity]

        devices.wait()  # as another stream may still be writing to the tensors
        snapshot: dict[str, Any] = tree_map(copy_leaf, checkpoint)
        del self.buffers[len(copies) :]
        devices.wait()
        return snapshot

    def _buffer(self, number: int, like: Tensor) -> Tensor:
        """Return the previous snapshot's buffer at this index, or a new one if its shape or dtype differs."""
        if number == len(self.buffers):
            self.buffers.append(devices.host_buffer(like))
        elif self.buffers[number].shape != like.shape or self.buffers[number].dtype != like.dtype:
            self.buffers[number] = devices.host_buffer(like)
        return self.buffers[number]


class AsyncWriter:
    """Writes checkpoints in a thread, from a snapshot of the state."""

    def __init__(self) -> None:
        self.snapshots = StagingBuffers()
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def submit(self, write: Callable[[dict[str, Any]], None], checkpoint: dict[str, Any], *, wait: bool) -> None:
        self.settle(wait=True)
        if wait:  # training is paused, so no snapshot is needed
            write(checkpoint)
        else:
            self.writing = self.thread.submit(write, self.snapshots.take(checkpoint))

    def settle(self, *, wait: bool) -> None:
        """Re-raise the background write's error, if the write has finished. With `wait`, wait for it first."""
        if self.writing is not None and (wait or self.writing.done()):
            writing, self.writing = self.writing, None
            writing.result()

    def close(self) -> None:
        self.thread.shutdown()
