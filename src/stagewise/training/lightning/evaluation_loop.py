"""Lightning's evaluation loop over Stagewise's batches, during training and after it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric
from typing_extensions import override

from stagewise.data.loading.evaluation_data import EvaluationData
from stagewise.patches.replacing import replaced
from stagewise.training.lightning.internals import batch_hooks_of
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.running_statistics import copy_from_rank_zero

_WITH_32_BIT_WEIGHTS = ("32-true", "bf16-mixed", "16-mixed")


@dataclass(frozen=True)
class EvaluationSets:
    """The sets of one split. They are built only after Lightning has called `setup`."""

    provider: Any  # the dataset, data module or module that they come from
    build: Callable[[], list[EvaluationData]]


class EvaluationLoop(_EvaluationLoop):
    """Replaces one of the trainer's evaluation loops."""

    def __init__(
        self, usual: _EvaluationLoop, process_group: ProcessGroup, source: EvaluationSets, precision: str | None = None
    ) -> None:
        """`precision` overrides the training precision, for a validation during training."""
        super().__init__(usual.trainer, usual._trainer_fn, usual._stage, False, usual.inference_mode)
        self.process_group = process_group
        self.source = source
        self.precision = precision
        self.sets: list[EvaluationData] = []
        self.around_batches: Callable[[], AbstractContextManager[None]] = nullcontext
        self.within_hooks = ExitStack()  # open from the hooks that start an evaluation to those that end it

    @override
    def setup_data(self) -> None:
        if not self.sets:
            self.sets = self.source.build()
        self._data_source.instance = self.sets if len(self.sets) > 1 else self.sets[0]
        with self._without_other_processes():
            super().setup_data()

    @override
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        # Lightning guesses a batch's size from its first entry, and weighs the metrics by that guess.
        connector = self.trainer._logger_connector
        start_batch = connector.on_batch_start

        def start_with_size(*args: Any) -> None:
            start_batch(*args)
            self._results.batch_size = self.sets[dataloader_idx].sizes[batch_idx]

        with replaced(connector, "on_batch_start", start_with_size):
            super()._evaluation_step(batch, batch_idx, dataloader_idx, *rest)

    @override
    def run(self) -> Any:
        module = self.trainer.lightning_module
        if self.process_group.size > 1:
            copy_from_rank_zero(list(module.buffers()))  # as the next step would
        with (
            self.within_hooks,
            self._without_other_processes(),
            self._validation_precision(),
            batch_hooks_of(self.source.provider, self.trainer),
        ):
            return self.run_batches()

    @override
    def on_run_start(self) -> None:
        super().on_run_start()
        self.within_hooks.enter_context(self.around_batches())
        self.within_hooks.enter_context(self.process_group.as_single_process())

    @override
    def on_run_end(self) -> Any:
        self.within_hooks.close()
        return super().on_run_end()

    @override
    def _on_evaluation_epoch_end(self) -> None:
        """Each rank has all samples by now, so user code that gathers outputs must see only its own rank."""
        with self.process_group.as_single_process():
            super()._on_evaluation_epoch_end()

    def run_batches(self) -> Any:
        return super().run()

    @contextmanager
    def _without_other_processes(self) -> Iterator[None]:
        """Context in which each rank acts as the only one. Each ends up with all samples, so none may be synced."""
        strategy, module = self.trainer.strategy, self.trainer.lightning_module
        with ExitStack() as patches:
            if self.process_group.size > 1:
                replacements = {
                    "_model": module,
                    "reduce": _unreduced,
                    "all_gather": _gathered_from_one,
                    "reduce_boolean_decision": self._decided_together,
                }
                for name, value in replacements.items():
                    patches.enter_context(replaced(strategy, name, value))
                for metric in module.modules():
                    if isinstance(metric, Metric):
                        patches.enter_context(replaced(metric, "distributed_available_fn", lambda: False))
            yield

    def _decided_together(self, decision: bool, all: bool = True) -> bool:
        """Combine the ranks' decisions, for callbacks such as ModelCheckpoint that must act alike on all ranks."""
        votes = self.process_group.gather(bool(decision))
        return False not in votes if all else True in votes

    @contextmanager
    def _validation_precision(self) -> Iterator[None]:
        """Context that autocasts to the validation precision, if both it and training's use 32-bit weights."""
        plugin = self.trainer.precision_plugin
        with ExitStack() as patches:
            if self.precision in _WITH_32_BIT_WEIGHTS and plugin.precision in _WITH_32_BIT_WEIGHTS:
                autocast = _autocasting(self.precision, self.trainer)
                patches.enter_context(replaced(plugin, "val_step_context", autocast.val_step_context))
            yield

    @override
    def teardown(self) -> None:
        super().teardown()
        for data in self.sets:
            data.close()


def around_batches(
    trainer: Trainer, context: Callable[[], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Context in which validation batches run inside `context`, and the other validation hooks outside of it."""
    return replaced(trainer.fit_loop.epoch_loop.val_loop, "around_batches", context)


def _autocasting(precision: Any, trainer: Trainer) -> Precision:
    if precision == "32-true":
        return Precision()
    device = trainer.strategy.root_device.type
    return MixedPrecision(
        precision, device, torch.amp.GradScaler(device, enabled=False) if precision == "16-mixed" else None
    )


def _unreduced(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _gathered_from_one(value: Any, *args: Any, **kwargs: Any) -> Any:
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.unsqueeze(0))
