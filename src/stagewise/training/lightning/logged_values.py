"""Makes what a module logs with `self.log` during training survive a resume."""

from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _METRICS,
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from typing_extensions import override

from stagewise.patches.replacing import replaced
from stagewise.training.lightning.joined_logs import HOOKS_OF_A_MICRO_BATCH, UNSYNCED, LogCall

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


class _MovedOnlyIfNeeded(_ResultMetric):
    """Lightning moves an entry to its value's device at each `self.log`, which takes a tenth of a quick step."""

    @override
    def to(self, *args: Any, **kwargs: Any) -> Any:
        is_there = not kwargs and args == (self.value.device,)
        return self if is_there else super().to(*args, **kwargs)


class LoggedValues(_ResultCollection):
    """Lightning's collection of logged values, which can be saved and restored.

    Lightning would repeat a step's value in every later row of its epoch. Here it goes into the next row only.
    """

    def __init__(self, joins_processes: bool) -> None:
        """With `joins_processes`, calls are recorded, so that those of all ranks can be replayed after each step."""
        super().__init__(training=True)
        self.joins_processes = joins_processes
        self.rounds: list[list[LogCall]] = []  # what this process has logged in the step so far
        self.sums_before_step: dict[str, dict[str, torch.Tensor]] = {}
        self.restored_sums: dict[str, dict[str, torch.Tensor]] = {}
        self.restored_keys: set[str] = set()  # entries that the module has not logged again yet
        self.unwritten: set[str] = set()  # entries that were logged since the last row

    def sums(self) -> dict[str, dict[str, torch.Tensor]]:
        """The running sums of the values that are logged with `on_epoch=True`."""
        running = {
            key: {name: getattr(entry, name).cpu() for name in entry._defaults}
            for key, entry in self.items()
            if entry.is_tensor and entry.meta.on_epoch and not entry.has_reset
        }
        return {**self.restored_sums, **running}

    def entries(self) -> dict[str, dict[str, Any]]:
        """Return how each value was logged, in case it is not logged again before its row or its epoch's end."""
        return {
            key: {
                "options": {name: getattr(entry.meta, name) for name in _OPTIONS},
                "reduce_fx": entry.meta.reduce_fx.__name__,
                "sync_dist": entry.meta.sync.should,
                "rank_zero_only": entry.meta.sync.rank_zero_only,
                "is_tensor": entry.is_tensor,
                "latest": entry._forward_cache.cpu() if isinstance(entry._forward_cache, torch.Tensor) else None,
                "is_unwritten": key in self.unwritten,
            }
            for key, entry in self.items()
            if not entry.has_reset
        }

    def forget_restored_sums(self) -> None:
        """At an epoch's end, drop the restored sums of values that the module has not logged again."""
        self.restored_sums = {}

    def restore(self, sums: dict[str, dict[str, Any]], entries: dict[str, dict[str, Any]], trainer: Trainer) -> None:
        """Restore what `sums` and `entries` returned in mid-epoch."""
        self.restored_sums = dict(sums)
        module = trainer.lightning_module
        for key, saved in entries.items():
            meta = _Metadata(**saved["options"], reduce_fx=saved["reduce_fx"])
            reduce = UNSYNCED if self._is_joined(meta.fx) else trainer.strategy.reduce
            meta.sync = _Sync(reduce, saved["sync_dist"] and not self._is_joined(meta.fx), saved["rank_zero_only"])
            entry = _ResultMetric(meta, saved["is_tensor"])
            if not entry.is_tensor:
                entry.value = dict(module.named_modules()).get(meta.metric_attribute)
                if entry.value is None:
                    continue
            for name, total in self.restored_sums.pop(key, {}).items():
                setattr(entry, name, total.clone())
            entry._forward_cache, entry._update_count = saved["latest"], 1
            self[key] = entry.to(module.device)
            self.restored_keys.add(key)
            if saved["is_unwritten"]:
                self.unwritten.add(key)
        if entries:  # or Lightning takes the next batch for the epoch's first, and clears them
            trainer._logger_connector._first_loop_iter = False

    def _is_joined(self, hook: str) -> bool:
        return self.joins_processes and hook in HOOKS_OF_A_MICRO_BATCH

    def begin_round(self) -> None:
        self.rounds.append([])

    def take_rounds(self) -> list[list[LogCall]]:
        """Return this process's calls in the step, and take them out of the sums."""
        for key, sums in self.sums_before_step.items():
            vars(self[key]).update(sums)
        rounds, self.rounds, self.sums_before_step = self.rounds, [], {}
        return rounds

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @override
    def log(self, fx: str, name: str, value: Any, *args: Any, **options: Any) -> None:
        key = f"{fx}.{name}"
        if self._is_joined(fx):
            options.update(sync_dist=False, sync_dist_fn=UNSYNCED, sync_dist_group=None)
            if self.rounds:
                self.rounds[-1].append(LogCall.of(self, fx, name, value, options))
        try:
            super().log(fx, name, value, *args, **options)
        except MisconfigurationException:
            if key not in self.restored_keys:
                raise
            restored = self.pop(key)  # the code now logs it with different options
            reduces_alike = restored.meta.reduce_fx is _Metadata(fx, name, reduce_fx=options["reduce_fx"]).reduce_fx
            if restored.is_tensor and restored.meta.on_epoch and reduces_alike:
                self.restored_sums[key] = _sums_of(restored)
            super().log(fx, name, value, *args, **options)
        self.restored_keys.discard(key)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @override
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        for name, total in self.restored_sums.pop(key, {}).items():
            setattr(self[key], name, total.to(value.device, copy=True))
        if self.rounds and self._is_joined(self[key].meta.fx):
            self.sums_before_step.setdefault(key, _sums_of(self[key]))
        super().update_metrics(key, value, batch_size)
        if self[key].is_tensor and type(self[key]) is _ResultMetric:
            self[key].__class__ = _MovedOnlyIfNeeded
        self.unwritten.add(key)

    @override
    def metrics(self, on_step: bool) -> _METRICS:
        with replaced(result, "convert_tensors_to_scalars", lambda value: value):  # see `progress_bar_metrics`
            metrics = super().metrics(on_step)
        if on_step and len(self.unwritten) < len(self):
            fresh = {self._forked_name(self[key], on_step)[1] for key in self.unwritten}
            metrics["log"] = {name: value for name, value in metrics["log"].items() if name in fresh}
        return metrics


def _sums_of(entry: _ResultMetric) -> dict[str, torch.Tensor]:
    return {name: getattr(entry, name) for name in entry._defaults}
