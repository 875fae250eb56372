"""Keeps an evaluation's code from computing with shards of the weights, where `.item()` would give one rank's part."""

import sys
from typing import Any

import torch

from stagewise.errors import StagewiseError

READS_SHARDS = "The evaluation uses weights outside the block that they belong to, so it needs the whole model."
_FRAMEWORKS = ("stagewise", "lightning", "pytorch_lightning")
_NOT_OF_VALUES = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "element_size"}
_NOT_OF_VALUES |= {"is_floating_point", "is_complex", "requires_grad_"}


def refuse_use_of_shards() -> None:
    """From now on in this process, raise if the user's code computes with a sharded tensor."""

    def guarded(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in _NOT_OF_VALUES and _is_called_by_user(sys._getframe(1)):  # noqa: SLF001
            raise StagewiseError(READS_SHARDS)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return function(*args, **(kwargs or {}))

    sharded: Any = torch.distributed.tensor.DTensor
    sharded.__torch_function__ = classmethod(guarded)


def _is_called_by_user(frame: Any) -> bool:
    while (module := str(frame.f_globals.get("__name__"))).partition(".")[0] == "torch":
        if module.startswith("torch.distributed"):
            return False
        frame = frame.f_back
    return module.partition(".")[0] not in _FRAMEWORKS
