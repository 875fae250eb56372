"""Gives BatchNorm the running statistics that one process would have.

No formula reproduces the rounding of every kernel. So after a round, the statistics pass from rank to rank, and each
rank runs its own inputs through the layers again.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _NormBase

from stagewise.data.seeds import generators_restored
from stagewise.nested import tree_map
from stagewise.patches.replacing import replaced
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.recomputing import is_recomputing


@dataclass(frozen=True)
class _Call:
    norm: nn.Module
    parameters: dict[str, Tensor | None]
    args: Any
    kwargs: Any

    def repeat(self) -> None:
        attributes = vars(self.norm)
        before = {name: attributes[name] for name in ("_parameters", "training")}
        attributes.update(_parameters=self.parameters, training=True)
        try:
            self.norm.forward(*self.args, **self.kwargs)
        finally:
            attributes.update(before)


def _kept(value: Any) -> Any:
    """Preserve an input's current value. One that requires gradients cannot change before the backward pass."""
    if not isinstance(value, Tensor):
        return value
    return value.detach() if value.requires_grad else value.clone()


class RunningStatistics:
    """The running statistics of a module's normalization layers."""

    def __init__(self, module: nn.Module, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self.norms = [
            part
            for part in module.modules()
            if isinstance(part, _NormBase) and part.track_running_stats and not isinstance(part, nn.SyncBatchNorm)
        ]
        self.calls: list[_Call] | None = None  # of this round; None outside of one
        self.ignores_calls = False
        self.updated: set[nn.Module] = set()
        self.read: set[nn.Module] = set()  # in eval mode, by a training step

    def buffers(self) -> list[Tensor]:
        return [buffer for norm in self.norms for buffer in norm.buffers(recurse=False)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Context that records the layers' calls. The hooks are temporary, so that user code can copy the model."""
        self.calls = self.calls or []
        hooks = [norm.register_forward_pre_hook(self._note, with_kwargs=True) for norm in self.norms]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def ignoring_calls(self) -> AbstractContextManager[None]:
        """Context for calls that every rank makes with the same inputs."""
        return replaced(self, "ignores_calls", True)

    def _note(self, norm: nn.Module, args: Any, kwargs: Any) -> None:
        if self.ignores_calls or is_recomputing():
            return
        (self.updated if norm.training else self.read).add(norm)
        if norm.training and self.process_group.rank > 0:
            assert self.calls is not None
            own = norm._parameters.items()  # noqa: SLF001
            parameters = {name: None if value is None else value.detach().clone() for name, value in own}
            self.calls.append(_Call(norm, parameters, tree_map(_kept, args), tree_map(_kept, kwargs)))

    @torch.no_grad()
    def update_in_rank_order(self) -> None:
        """Update the statistics in rank order after a round. All ranks call this, and end with the same statistics."""
        calls, self.calls = self.calls or [], None
        buffers, rank, last = self.buffers(), self.process_group.rank, self.process_group.size - 1
        if not buffers:
            return
        flat = _joined(buffers)
        if rank > 0:
            distributed.recv(flat, rank - 1)
            _fill(buffers, flat)
            with generators_restored():
                for call in calls:
                    call.repeat()
            flat = _joined(buffers)
        if rank < last:
            distributed.send(flat, rank + 1)
        distributed.broadcast(flat, last)
        _fill(buffers, flat)


@torch.no_grad()
def copy_from_rank_zero(tensors: list[Tensor]) -> None:
    """Broadcast the dense tensors from rank 0 in one collective, whatever their dtypes and strides."""
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel()]
    if dense:
        flat = _joined(dense)
        distributed.broadcast(flat, 0)
        if distributed.get_rank():
            _fill(dense, flat)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def _fill(tensors: list[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.nbytes for tensor in tensors]), strict=True):
        tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
