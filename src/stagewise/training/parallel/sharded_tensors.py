"""Tensors of which each process holds some rows. The functions here also take plain tensors."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from stagewise.tensor_files.reading import LazyTensor

_GATHERED_BYTES = 1 << 25  # at a time, on each process


def is_sharded(value: Any) -> bool:
    """Whether the value is a DTensor. Avoids the slow import, as none can exist until the class is imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This process's rows."""
    rows: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor  # noqa: SLF001
    return rows.detach()


def whole(tensor: Any) -> Tensor:
    """Gather the whole tensor. All ranks call this."""
    gathered: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return gathered


def rows_of_rank(tensor: Any, rank: int | None = None) -> range:
    """Return the rows of a sharded tensor that a rank holds; by default, this rank."""
    mesh, count = tensor.device_mesh, tensor.shape[0]
    rank = mesh.get_coordinate()[0] if rank is None else rank  # which also holds within `as_single_process`
    each = math.ceil(count / mesh.size())
    return range(min(rank * each, count), min((rank + 1) * each, count))


def sharded_like(model: Any, value: Tensor) -> Tensor:
    """Return this rank's shard of `value` if the tensor `model` is sharded. Only that shard is read."""
    if not is_sharded(model) or is_sharded(value):
        return value
    rows = rows_of_rank(model)
    own = value.rows(rows.start, rows.stop) if isinstance(value, LazyTensor) else value[rows.start : rows.stop].clone()
    shard: Tensor = torch.distributed.tensor.DTensor.from_local(
        own.to(model.device).contiguous(), model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
    return shard


def replace_shards(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """After training, give a sharded module whole weights, for one process to use alone."""
    wholes: dict[Tensor, nn.Parameter] = {}
    for name, shard in list(module.named_parameters(remove_duplicate=False)):
        if is_sharded(shard):
            path, _, key = name.rpartition(".")
            owner = module.get_submodule(path)
            setattr(owner, key, wholes.setdefault(shard, nn.Parameter(weights[name], shard.requires_grad)))
            owner._load_state_dict_post_hooks.clear()  # FSDP's would look for the shard  # noqa: SLF001


def total_norm(tensors: Sequence[Tensor], *, exact: bool = True) -> Tensor:
    """Return `get_total_norm` of the whole tensors. Without `exact`, it is faster, but rounds differently."""
    sharded = [tensor for tensor in tensors if is_sharded(tensor)]
    if not sharded:
        return torch.nn.utils.get_total_norm(tensors)
    if exact:
        found = torch.cat([_norms_from_whole_tensors(batch) for batch in _batches(sharded)])
    else:
        found = torch.stack(_norms([local(tensor) for tensor in sharded])).double().square()
        distributed.all_reduce(found)
        found = found.sqrt()
    of_sharded = iter(found)
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        norm = next(of_sharded).to(tensor.dtype) if is_sharded(tensor) else _norms([tensor])[0]
        by_dtype.setdefault(tensor.dtype, []).append(norm)
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm for norms in by_dtype.values() for norm in norms]))
    return total


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2.0))  # noqa: SLF001


def _batches(tensors: list[Any]) -> Iterator[list[Any]]:
    """Yield runs of tensors of one dtype, small enough for the ranks to gather between them."""
    limit = _GATHERED_BYTES * tensors[0].device_mesh.size()
    batch: list[Any] = []
    size = 0
    for tensor in tensors:
        if batch and (size >= limit or tensor.dtype != batch[0].dtype):
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    yield batch


def _norms_from_whole_tensors(tensors: list[Any]) -> Tensor:
    """Gather each tensor on one rank, which sends its norm to the others."""
    mesh = tensors[0].device_mesh
    ranks, rank = range(mesh.size()), mesh.get_local_rank()
    numbers_of: list[list[int]] = [[] for _ in ranks]
    loads = [0 for _ in ranks]
    for number, tensor in enumerate(tensors):
        owner = loads.index(min(loads))
        numbers_of[owner].append(number)
        loads[owner] += tensor.numel()
    sending = [[local(tensors[number]).reshape(-1) for number in numbers] for numbers in numbers_of]
    own = [tensors[number] for number in numbers_of[rank]]
    arriving = [[len(rows_of_rank(one, sender)) * math.prod(one.shape[1:]) for one in own] for sender in ranks]
    sent = torch.cat([part for parts in sending for part in parts])
    received = sent.new_empty(loads[rank])
    sent_sizes = [sum(map(len, parts)) for parts in sending]
    distributed.all_to_all_single(received, sent, list(map(sum, arriving)), sent_sizes)
    pieces = received.split([size for sizes in arriving for size in sizes]) if own else ()
    wholes = [torch.cat(pieces[at :: len(own)]).view(one.shape) for at, one in enumerate(own)]
    norms = sent.new_zeros(len(tensors), dtype=torch.float64)
    if own:
        norms[numbers_of[rank]] = torch.stack(_norms(wholes)).double()
    distributed.all_reduce(norms)  # one number and zeros, so exact in any order
    return norms
