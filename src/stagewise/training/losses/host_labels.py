"""Repeats on the host what a forward pass does to the batch's labels, so that counting them does not wait for a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.nested import tree_leaves, tree_map
from stagewise.runtime import devices

_CASTS = {"to", "type_as", "long", "int", "float", "bool"}
_REPEATED = {
    *("__getitem__", "clone", "contiguous", "detach", "flatten", "pad", "permute", "reshape", "roll"),
    *("squeeze", "transpose", "unsqueeze", "view", "masked_fill", "sum", "count_nonzero"),
    *("eq", "ne", "ge", "gt", "__eq__", "__ne__", "__ge__", "__gt__", "__and__", "__invert__"),
}
_MAX_ELEMENTS = 1 << 20  # so that images are skipped


def repeat_on_host(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    """Repeat a GPU call on the host for `devices.on_host`, if all of its arguments have host copies."""
    if torch.compiler.is_compiling() or not args:
        return
    if (name := getattr(function, "__name__", "")) not in _REPEATED and name not in _CASTS:
        return
    if not (isinstance(args[0], Tensor) and isinstance(result, Tensor) and result.is_cuda and args[0].is_cuda):
        return
    source = devices.on_host(args[0])
    if not source.is_cpu or source.numel() > _MAX_ELEMENTS:
        return
    if name in _CASTS:
        devices.note_host_copy(result, source.to(result.dtype))
        return
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    if all(leaf.is_cpu for leaf in tree_leaves((host_args, host_kwargs)) if isinstance(leaf, Tensor)):
        copy = function(*host_args, **host_kwargs)
        if copy.dtype == result.dtype:  # autocast may have changed it
            devices.note_host_copy(result, copy)


def _on_host(value: Any) -> Any:
    return devices.on_host(value) if isinstance(value, Tensor) else value
