"""Gloo does NCCL's work. A group that was asked for as NCCL's refuses tensors on the CPU, as a real one does."""

import torch
from torch import distributed
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

_EXCHANGES = (
    "allreduce",
    "broadcast",
    "allgather",
    "_allgather_base",
    "alltoall_base",
    "reduce_scatter",
    "send",
    "recv",
)
_nccl_groups = set()
_new_group, _device_for_objects = c10d._new_process_group_helper, c10d._get_object_coll_device


def new_group(size, rank, ranks, backend, *args, **kwargs):
    is_nccl = str(backend) == "nccl"
    backend = c10d.Backend("gloo") if is_nccl else backend
    group, store = _new_group(size, rank, ranks, backend, *args, **{**kwargs, "device_id": None})
    if is_nccl and isinstance(group, distributed.ProcessGroup):
        _nccl_groups.add(group.group_name)
        c10d._world.pg_map[group] = (c10d.Backend("nccl"), c10d._world.pg_map[group][1])
    return group, store


def device_for_objects(group=None):
    return "cuda" if (group or c10d._get_default_group()).group_name in _nccl_groups else _device_for_objects(group)


def refusing_cpu_tensors(exchange):
    def checked(group, *args, **kwargs):
        has_cpu_tensor = any(torch.is_tensor(leaf) and not leaf.is_cuda for leaf in tree_leaves(args))
        if has_cpu_tensor and group.group_name in _nccl_groups:
            raise RuntimeError("No backend type associated with device type cpu (emulated)")
        return exchange(group, *args, **kwargs)

    return checked


def install(native, note_wait):
    def barrier(group=None, *args, **kwargs):
        distributed.all_reduce(torch.zeros(1, device="cuda"), group=group)
        note_wait()

    c10d._new_process_group_helper, c10d._get_object_coll_device = new_group, device_for_objects
    distributed.barrier = c10d.barrier = barrier
    distributed.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for this device
    for name in _EXCHANGES:
        setattr(distributed.ProcessGroup, name, refusing_cpu_tensors(getattr(distributed.ProcessGroup, name)))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            native.run_operator_on_host(name.encode())
