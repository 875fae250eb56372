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


class AsyncWriter:
    """The thread that writes, and the copy of the state that it writes from."""

    def __init__(self) -> None:
        self.snapshots = StagingBuffers()
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def submit(self, write: Callable[[dict[str, Any]], None], checkpoint: dict[str, Any], *, wait: bool) -> None:
        self.settle(wait=True)
        if wait:  # training stands still, so it needs no copy
            write(checkpoint)
        else:
            self.writing = self.thread.submit(write, self.snapshots.take(checkpoint))

    def settle(self, *, wait: bool) -> None:
        """Raise what the write in the background has raised, if it has ended. `wait` lets it end first."""
        if self.writing is not None and (wait or self.writing.done()):
            writing, self.writing = self.writing, None
            writing.result()

    def close(self) -> None:
        self.thread.shutdown()
