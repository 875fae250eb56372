"""Gathers values that contain GPU tensors, without waiting for the GPU.

The hosts exchange the values, with a placeholder for each such tensor. The GPUs exchange the tensors.
"""

import io
import pickle
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from stagewise.training.parallel.process_group import ProcessGroup

Value = TypeVar("Value")

_ALIGNMENT = 16  # in bytes, which suits every dtype


class _Place(NamedTuple):
    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[_Place, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> _Place | None:
        if not (isinstance(value, Tensor) and value.is_cuda):
            return None
        place = _Place(self.size, self.size + value.nbytes, value.dtype, tuple(value.shape))
        self.tensors.append((place, value.detach()))
        self.size = place.end + -place.end % _ALIGNMENT
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, received: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self.received = received

    def persistent_load(self, place: _Place) -> Tensor:
        return _view(self.received, place).clone()


def _view(flat: Tensor, place: _Place) -> Tensor:
    return flat[place.start : place.end].view(place.dtype).view(place.shape)


def gather_on_device(process_group: ProcessGroup, value: Value) -> list[Value]:
    """Return every rank's value, in rank order."""
    if process_group.accelerator == "cpu":
        return process_group.gather(value)
    packer = _Packer(file := io.BytesIO())
    packer.dump(value)
    by_rank = process_group.gather((file.getvalue(), packer.size))
    sent = torch.zeros(max(size for _, size in by_rank), dtype=torch.uint8, device=process_group.accelerator)
    for place, tensor in packer.tensors:
        _view(sent, place).copy_(tensor)
    received = [torch.empty_like(sent) for _ in by_rank]
    if len(sent):
        distributed.all_gather(received, sent)
    return [_Unpacker(pickled, flat).load() for (pickled, _), flat in zip(by_rank, received, strict=True)]
