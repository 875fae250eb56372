"""Changes Lightning's copies between host and GPU, so that no step waits and no state is copied needlessly."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import _TransferableDataType
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from stagewise.patches.replacing import replace, replaced
from stagewise.runtime import devices
from stagewise.training.lightning.internals import overrides

_TO_TENSOR = "_LightningModule__to_tensor"


def adapt_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    replace(strategy, "teardown", partial(_tear_down_in_place, strategy, strategy.teardown))
    if strategy.root_device.type == "cuda":
        replace(strategy, "batch_to_device", partial(_batch_to_device, trainer, strategy.batch_to_device))
        replace(strategy, "reduce", _without_barrier(strategy.reduce))


def _tear_down_in_place(strategy: Strategy, tear_down: Any) -> None:
    """Lightning's would move the weights, the gradients and the optimizers' state to the host, on every rank."""
    with replaced(strategy, "_optimizers", []), replaced(strategy.lightning_module, "cpu", lambda: None):
        tear_down()


def _batch_to_device(trainer: Trainer, to_device: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Copy the batch without blocking, unless the user's own hook or batch class does the transfer."""
    hooks: Any = trainer._data_connector._datahook_selector
    if not overrides(hooks.get_instance("transfer_batch_to_device"), "transfer_batch_to_device"):
        batch = _sent_ahead(batch, trainer.strategy.root_device)
    return to_device(batch, *args, **kwargs)


def _sent_ahead(batch: Any, device: torch.device) -> Any:
    def send(value: Any) -> Any:
        if isinstance(value, Tensor):
            return devices.send_ahead(value, device)
        if isinstance(value, UserDict):  # such as a tokenizer's BatchEncoding, whose `to` waits
            value = copy.copy(value)
            value.data = _sent_ahead(value.data, device)
        return value

    return apply_to_collection(batch, _TransferableDataType, send)


def _without_barrier(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(*args: Any, **kwargs: Any) -> Any:  # not a partial, which Lightning would deep-copy with the strategy
        with replaced(torch.distributed, "barrier", lambda **_: None):
            return reduce(*args, **kwargs)

    return reduced


@contextmanager
def logging_numbers_without_waiting() -> Iterator[None]:
    """Context in which `self.log` creates a number's tensor on the GPU, instead of a blocking copy from the host."""
    to_tensor = getattr(LightningModule, _TO_TENSOR)

    def filled_in(module: LightningModule, value: Any, name: str) -> Any:
        if isinstance(value, int | float) and module.device.type == "cuda":
            value = torch.full((), float(value), device=module.device, dtype=_logged_dtype())
        return to_tensor(module, value, name)

    setattr(LightningModule, _TO_TENSOR, filled_in)
    try:
        yield
    finally:
        setattr(LightningModule, _TO_TENSOR, to_tensor)


def _logged_dtype() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def follow_conversion(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Update `device` and `dtype` of the Lightning modules in a model whose tensors `convert` was applied to."""
    for part in model.modules():
        own = vars(part)
        if "_device" in own and isinstance(own.get("_dtype"), torch.dtype):  # under either of Lightning's names
            converted = convert(torch.empty(0, device=own["_device"], dtype=own["_dtype"]))
            own.update(_device=converted.device, _dtype=converted.dtype)
