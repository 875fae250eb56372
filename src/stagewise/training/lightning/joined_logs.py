"""Gives several processes the logged values of a single one, by replaying all `self.log` calls in its order."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _Sync
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor

from stagewise.runtime import devices

HOOKS_OF_A_MICRO_BATCH = (
    *("on_train_batch_start", "training_step", "on_before_backward"),
    *("backward", "on_after_backward", "on_train_batch_end"),
)
UNSYNCED = _Sync.no_op
"""Replaces the strategy's `reduce` for a value that is already complete on every rank."""


@dataclass(frozen=True)
class LogCall:
    """One call of `self.log`, in a form that can be sent to another process."""

    hook: str
    name: str
    value: Tensor | None  # for a torchmetrics Metric, its value on this batch
    options: dict[str, Any]

    @classmethod
    def of(cls, results: _ResultCollection, hook: str, name: str, value: Any, options: dict[str, Any]) -> "LogCall":
        """Build from the arguments of `results.log`, while `results` still holds the batch."""
        size = options["batch_size"] if options["batch_size"] is not None else results.batch_size
        is_tensor = isinstance(value, Tensor)
        if size is None and is_tensor and options["on_epoch"] and _is_mean(options["reduce_fx"]):
            size = 1 if results.batch is None else extract_batch_size(results.batch)
        number = value if is_tensor else value._forward_cache
        options = {
            **options,
            "batch_size": 1 if size is None else size,
            "sync_dist_fn": UNSYNCED,
            "sync_dist_group": None,
            "metric_attribute": None if is_tensor else options["metric_attribute"],
        }
        return cls(hook, name, number.detach().clone() if isinstance(number, Tensor) else None, options)

    def make(self, results: _ResultCollection, module: LightningModule) -> None:
        value: Any = None if self.value is None else devices.send(self.value, module.device)
        if (path := self.options["metric_attribute"]) is not None:
            metric: Any = module.get_submodule(path)
            metric._forward_cache, value = value, metric
        results.log(self.hook, self.name, value, **self.options)


def _is_mean(reduce_fx: Any) -> bool:
    return str(getattr(reduce_fx, "__name__", reduce_fx)).lower() in ("mean", "avg")
