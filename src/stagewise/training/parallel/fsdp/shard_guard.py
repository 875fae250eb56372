"""Stops code that would go wrong on a sharded model. An evaluation's job then runs it again in one process."""

import os
import sys
from typing import Any

import torch

from stagewise.errors import StagewiseError

NEEDS_ONE_PROCESS = "The evaluation needs the whole model in one process"
_FRAMEWORKS = ("stagewise", "lightning", "pytorch_lightning")
_NOT_OF_VALUES = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "element_size"}
_NOT_OF_VALUES |= {"is_floating_point", "is_complex", "requires_grad_"}


def guard_evaluation() -> None:
    """From now on in this process, raise if the user's code computes with a shard, or appends to a file.

    On a shard, `.item()` would give one rank's part. Each rank would append the same lines.
    """

    def refuse_appending(event: str, arguments: tuple[Any, ...]) -> None:
        is_appending = event == "open" and arguments[2] & os.O_APPEND and arguments[0] != os.devnull
        if is_appending and _is_called_by_user(sys._getframe(1)):  # noqa: SLF001
            raise StagewiseError(f"{NEEDS_ONE_PROCESS}, as it appends to {arguments[0]}.")

    def guarded(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in _NOT_OF_VALUES and _is_called_by_user(sys._getframe(1)):  # noqa: SLF001
            raise StagewiseError(f"{NEEDS_ONE_PROCESS}, as it uses weights outside their block.")
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return function(*args, **(kwargs or {}))

    sharded: Any = torch.distributed.tensor.DTensor
    sharded.__torch_function__ = classmethod(guarded)
    sys.addaudithook(refuse_appending)


def refuse_partial_numbers() -> None:
    """From now on in this process, raise if the user's code makes a number of one rank's part of a reduction.

    Gathering it instead would hang a hook that runs on one rank only.
    """

    def guarded(convert: Any) -> Any:
        def converted(tensor: Any) -> Any:
            is_partial = any(placement.is_partial() for placement in tensor.placements)
            if is_partial and _is_called_by_user(sys._getframe(1)):  # noqa: SLF001
                raise StagewiseError(
                    "Under fsdp, a number that your code takes from the weights or gradients would be only this "
                    "process's part. Call .full_tensor() before .item() or float(), on all processes."
                )
            return convert(tensor)

        return converted

    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(torch.distributed.tensor.DTensor, name, guarded(getattr(torch.Tensor, name)))


def _is_called_by_user(frame: Any) -> bool:
    while (module := str(frame.f_globals.get("__name__"))).partition(".")[0] in ("torch", "pathlib"):
        if module.startswith("torch.distributed"):
            return False
        frame = frame.f_back
    return module.partition(".")[0] not in _FRAMEWORKS
