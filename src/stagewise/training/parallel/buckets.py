"""The ordered gradient sum for parameters that are not sharded.

Gradients are sent in buckets during the backward pass. Each rank receives one slice of every rank's bucket, and adds
them to its running total in rank order. After a step's last round, the totals are all-gathered.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from stagewise.errors import StagewiseError
from stagewise.training.parallel.gradient_sums import NO_GRADIENT, add_in_order
from stagewise.training.parallel.process_group import ProcessGroup

_BUCKET_BYTES = 25 << 20
_SLICE_BYTES = 400 << 10  # the least for each rank, or the number of messages would grow with the square of the ranks
_ALIGNMENT = 128  # in elements; a GPU sums an unaligned tensor in a different order


def _rounded_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


class _Bucket:
    """Parameters whose gradients are sent together, followed by a flag for each that says whether it had one."""

    def __init__(self, parameters: list[nn.Parameter], process_group: ProcessGroup) -> None:
        self.parameters = parameters
        self.process_group = process_group
        self.places = []  # each gradient's strides, and its offset
        self.flags_at = 0
        for parameter in parameters:
            self.places.append((torch.empty_like(parameter, device="meta").stride(), self.flags_at))
            self.flags_at += _rounded_up(parameter.numel(), _ALIGNMENT)
        self.size = _rounded_up(self.flags_at + len(parameters), process_group.size)
        self.ready: set[nn.Parameter] = set()  # in this backward pass
        self.used: set[nn.Parameter] = set()  # by this process, in this step
        self.total: Tensor | None = None  # of this process's slice
        self.sent = self.received = torch.empty(0)
        self.work: Any = None

    def _views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(self.parameters, self.places, strict=True)
        return [flat.as_strided(parameter.shape, *place) for parameter, place in pairs]

    def _packed(self) -> Tensor:
        flat = self.parameters[0].new_empty(self.size)
        has_gradient = [parameter.grad is not None for parameter in self.parameters]
        for parameter, view in zip(self.parameters, self._views(flat), strict=True):
            if parameter.grad is None:
                view.fill_(NO_GRADIENT)
            else:
                view.copy_(parameter.grad)
                self.used.add(parameter)
        if flat.is_cuda:  # reading the flags would wait for the GPU, so the hosts exchange them instead
            return flat
        flags = flat[self.flags_at : self.flags_at + len(has_gradient)]
        if all(has_gradient):
            flags.fill_(1)
        else:
            flags.copy_(torch.tensor(has_gradient))
        return flat

    def begin_step(self) -> None:
        """Start the total with any gradients that were not cleared. These are the same on all ranks."""
        self.used, self.total = set(), None
        if any(parameter.grad is not None for parameter in self.parameters):
            self.total = self._packed().chunk(self.process_group.size)[self.process_group.rank].clone()
            self.clear()

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def send(self) -> None:
        self.sent = self._packed()
        self.received = torch.empty_like(self.sent)
        self.work = distributed.all_to_all_single(self.received, self.sent, async_op=True)

    def add(self, rescales: Sequence[float], *, is_last: bool) -> None:
        """Add what has arrived. In the last round, start to gather the totals."""
        self.work.wait()
        total = add_in_order(self.total, self.received.view(self.process_group.size, -1), rescales)
        if is_last:
            self.work = distributed.all_gather(list(self.sent.chunk(self.process_group.size)), total, async_op=True)
            self.total = None
        else:
            self.total = total.clone() if self.total is None else total
            self.sent = torch.empty(0)
        self.received = torch.empty(0)

    def end_step(self, used_by_others: Collection[nn.Parameter]) -> None:
        """Give each parameter the sum, unless no process had a gradient for it. Only a GPU needs `used_by_others`."""
        self.work.wait()
        flags = [parameter in self.used or parameter in used_by_others for parameter in self.parameters]
        if self.sent.is_cpu and not all(flags):
            flags = self.sent[self.flags_at : self.flags_at + len(flags)].bool().tolist()
        for parameter, view, is_used in zip(self.parameters, self._views(self.sent), flags, strict=True):
            parameter.grad = view if is_used else None
        self.sent, self.work = torch.empty(0), None


def _grouped(parameters: Sequence[nn.Parameter], ranks: int) -> list[list[nn.Parameter]]:
    """Group the parameters into buckets, the last ones first, as their gradients are ready first."""
    groups: list[list[nn.Parameter]] = []
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    filled: dict[torch.dtype, int] = {}
    for parameter in reversed(parameters):
        dtype = parameter.dtype
        if dtype not in filling or filled[dtype] >= max(_BUCKET_BYTES, ranks * _SLICE_BYTES):
            filling[dtype], filled[dtype] = [], 0
            groups.append(filling[dtype])
        filling[dtype].append(parameter)
        filled[dtype] += parameter.nbytes
    return groups


def sparse_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters whose gradients are sparse."""
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse]
    return list(dict.fromkeys(table.weight for table in tables))  # type: ignore[misc]


class OrderedBuckets:
    """Sums the gradients of the parameters that are currently trainable."""

    def __init__(
        self,
        parameters: Callable[[], Iterator[nn.Parameter]],
        sparse: list[nn.Parameter],
        process_group: ProcessGroup,
        *,
        overlaps: bool,
    ) -> None:
        """Without `overlaps`, buckets are sent only after the backward pass."""
        self.overlaps = overlaps
        self.parameters = parameters
        self.sparse: dict[nn.Parameter, Tensor | None] = dict.fromkeys(sparse)  # each with its total
        self.process_group = process_group
        self.buckets: list[_Bucket] = []
        self.bucket_of: dict[nn.Parameter, _Bucket] = {}
        self.hooks: list[Any] = []
        self.sent: int | None = None  # the number of buckets sent; None outside a backward pass
        self.rescales: Sequence[float] = ()
        self.is_last = False

    def begin_step(self) -> None:
        """Set up the buckets, before the backward pass of a step's first round."""
        trainable = [one for one in self.parameters() if one.requires_grad and one not in self.sparse]
        if self.bucket_of.keys() != set(trainable):
            self._lay_out(trainable)
        for bucket in self.buckets:
            bucket.begin_step()
        for parameter in self.sparse:
            self.sparse[parameter], parameter.grad = parameter.grad, None

    def _lay_out(self, trainable: list[nn.Parameter]) -> None:
        for hook in self.hooks:
            hook.remove()
        self.buckets = [_Bucket(group, self.process_group) for group in _grouped(trainable, self.process_group.size)]
        self.bucket_of = {parameter: bucket for bucket in self.buckets for parameter in bucket.parameters}
        self.hooks = [parameter.register_post_accumulate_grad_hook(self._note_ready) for parameter in trainable]

    def clear_sent(self) -> None:
        """Clear the previous round's gradients, which were kept until now so that hooks could see them."""
        for parameter in (*self.bucket_of, *self.sparse):
            parameter.grad = None

    @contextmanager
    def summing(self, rescales: Sequence[float], *, is_last: bool) -> Iterator[None]:
        """Context around a backward pass. After the last one, each parameter has the step's gradient."""
        self.rescales, self.is_last, self.sent = rescales, is_last, 0
        for bucket in self.buckets:
            bucket.ready = set()
        try:
            yield
            with torch.no_grad():
                self._finish()
        finally:
            self.sent = None

    def _note_ready(self, parameter: nn.Parameter) -> None:
        if self.sent is None or not self.overlaps:
            return
        bucket = self.bucket_of[parameter]
        if parameter in bucket.ready and bucket in self.buckets[: self.sent]:
            raise StagewiseError(
                "A parameter has got a second gradient in one backward pass, after its first was sent. That comes from "
                "checkpointing with use_reentrant=True. Use use_reentrant=False, or trainer.recompute."
            )
        bucket.ready.add(parameter)
        while self.sent < len(self.buckets):
            following = self.buckets[self.sent]
            if len(following.ready) < len(following.parameters):
                break
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        """Send the next bucket, in the same order on all ranks. Add the previous one, which has had time to arrive."""
        assert self.sent is not None
        self.buckets[self.sent].send()
        if self.is_last:
            self.buckets[self.sent].clear()
        if self.sent:
            self.buckets[self.sent - 1].add(self.rescales, is_last=self.is_last)
        self.sent += 1

    def _finish(self) -> None:
        for _ in self.buckets[self.sent :]:
            self._send_next()
        if self.buckets:
            self.buckets[-1].add(self.rescales, is_last=self.is_last)
        if self.is_last:
            used = self._used_anywhere() if self.process_group.accelerator == "cuda" else set()
            for bucket in self.buckets:
                bucket.end_step(used)
        for parameter in self.sparse:
            self._add_sparse(parameter)

    def _used_anywhere(self) -> set[nn.Parameter]:
        counts = self.process_group.sum_numbers([one in bucket.used for one, bucket in self.bucket_of.items()])
        return {parameter for parameter, count in zip(self.bucket_of, counts, strict=True) if count}

    def _add_sparse(self, parameter: nn.Parameter) -> None:
        total = self.sparse[parameter]
        gradients = self.process_group.gather(None if parameter.grad is None else parameter.grad.cpu())
        for gradient, rescale in zip(gradients, self.rescales, strict=True):
            if total is not None and rescale != 1:
                total.mul_(rescale)
            if gradient is not None:
                on_device = gradient.to(parameter.device)
                total = on_device if total is None else total.add_(on_device)
        self.sparse[parameter] = None if self.is_last else total
        if self.is_last:
            parameter.grad = total
