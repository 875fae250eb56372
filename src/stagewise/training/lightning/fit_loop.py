"""Lightning's fit loop, addressed by step.

Lightning runs every micro-batch, hook and optimizer step. What is replaced is how it counts: its own resume
infers where it stood from micro-batch counters, and repeats or skips hooks at several cuts. Here the step and
the place in the data say it all, and the only moment to save is between two steps, when all is done for one.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.utilities import CombinedLoader

from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError
from stagewise.training.lightning.logged_values import LoggedValues
from stagewise.training.lightning.stage_trainer import apply_batch_hooks
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.model.side_effects import without_side_effects


class StageRunner(Protocol):
    """Decides what happens around the steps."""

    def training_data(self) -> TrainingData: ...

    def before_start(self) -> None: ...

    def after_start(self) -> None: ...

    def is_over(self) -> bool: ...

    def before_step(self, position_after: DataPosition, ends_epoch: bool) -> bool:
        """Returns whether to validate after the step."""

    def around_micro_batch(self, batch: Any) -> AbstractContextManager[None]: ...

    def between_steps(self) -> None: ...

    def before_end(self) -> None: ...


class _OneBatch:
    """Stands in for Lightning's fetcher, which would read ahead of the reseeding."""

    def __init__(self, batch: Any, done: bool) -> None:
        self.batch, self.done = batch, done

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0


class StepLoop(_TrainingEpochLoop):
    def __init__(self, trainer: Trainer, max_steps: int) -> None:
        super().__init__(trainer, max_steps=max_steps)
        self._results = self.logged = LoggedValues()
        self.validates = False

    @property
    def global_step(self) -> int:
        """One for each batch, however many optimizers a module steps by hand."""
        total: Any = self.batch_progress.total
        return int(total.processed // self.trainer.accumulate_grad_batches)

    def run_micro_batch(self, batch: Any, ends_epoch: bool, validates: bool) -> None:
        fetcher: Any = _OneBatch(batch, ends_epoch)
        self.validates = validates
        try:
            self.advance(fetcher)
        except StopIteration:
            raise StagewiseError(
                "on_train_batch_start returned -1, but a stage cannot skip the rest of an epoch."
            ) from None
        if self.trainer._logger_connector.should_update_logs and not self._should_accumulate():
            self.logged.unwritten.clear()
        module = self.trainer.lightning_module
        # Lightning clears gradients for validation, but a module may be accumulating them by hand.
        by_hand = validates and not module.automatic_optimization
        gradients = [(parameter, parameter.grad) for parameter in module.parameters()] if by_hand else []
        self.on_advance_end(fetcher)
        for parameter, gradient in gradients:
            parameter.grad = gradient

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.validates

    def _should_check_val_epoch(self) -> bool:
        return False

    def _num_ready_batches_reached(self) -> bool:
        return self.batch_progress.is_last_batch

    def _broadcast_sigterm_tensor(self) -> None:
        """This would be a blocking exchange before every micro-batch."""


class StageLoop(_FitLoop):
    epoch_loop: StepLoop

    def __init__(self, trainer: Trainer, conductor: StageRunner, seed: int, step: int, position: DataPosition) -> None:
        super().__init__(trainer, max_epochs=trainer.fit_loop.max_epochs)
        self.epoch_loop = StepLoop(trainer, trainer.fit_loop.max_steps)
        self.conductor, self.seed, self.step, self.position = conductor, seed, step, position
        self.restarts_epoch = False  # whether to call the epoch's start hooks although it is under way
        self.still: list[torch.nn.Module] = []  # frozen modules that are kept in eval mode
        self.data: TrainingData | None = None

    def setup_data(self) -> None:
        if self.data is None:
            self.data = self.conductor.training_data()
            self.trainer.accumulate_grad_batches = self.data.layout.accumulation
            self._combined_loader = CombinedLoader(self.data, "max_size_cycle")
            self._enter_epoch()

    def _enter_epoch(self) -> None:
        assert self.data is not None
        steps = self.data.enter(self.position.epoch)
        self.max_batches = float("inf") if steps is None else steps * self.data.layout.accumulation

    def set_counters(self) -> None:
        """Lightning's counters, as they would stand had this process trained all steps so far."""
        steps, accumulation = self.epoch_loop, self.trainer.accumulate_grad_batches
        optimizer = steps.automatic_optimization.optim_progress.optimizer.step
        for tracker, count in (
            (self.epoch_progress.total, self.position.epoch),
            (self.epoch_progress.current, self.position.epoch),
            (steps.batch_progress.total, self.step * accumulation),
            (steps.batch_progress.current, self.position.step * accumulation),
            (optimizer.total, self.step),
            (optimizer.current, self.position.step),
            (steps.manual_optimization.optim_step_progress.total, self.step),
        ):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
        if self.position.step:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
        steps._batches_that_stepped = self.step

    def run(self) -> None:
        torch.set_grad_enabled(True)
        self.set_counters()
        self.conductor.before_start()
        reseed(derive_seed(self.seed, "start"))
        self.on_run_start()
        self.conductor.after_start()
        while not self.conductor.is_over():
            self._run_epoch()
        self.conductor.before_end()
        self.on_run_end()

    def _run_epoch(self) -> None:
        assert self.data is not None
        self._enter_epoch()
        if self.position.step == 0 or self.restarts_epoch:
            self.epoch_loop.reset()
            reseed(derive_seed(self.seed, "epoch start", self.step))
            self.on_advance_start()
            if self.restarts_epoch:
                self.set_counters()
            self.restarts_epoch = False
        for micro_batches, ends_epoch, position in self.data.rest_of_epoch(self.position):
            self._run_step(micro_batches, ends_epoch, self.conductor.before_step(position, ends_epoch))
            self.step, self.position = self.step + 1, position
            if not ends_epoch:
                self.conductor.between_steps()
                if self.conductor.is_over():
                    return
        reseed(derive_seed(self.seed, "epoch end", self.step))
        self.on_advance_end()
        self.epoch_loop.logged.restored_sums = {}
        self.position = self.position.next_epoch()
        self.conductor.between_steps()

    def _run_step(self, micro_batches: Iterator[Any], ends_epoch: bool, validates: bool) -> None:
        assert self.data is not None
        layout = self.data.layout
        if self.trainer.accumulate_grad_batches != layout.accumulation:
            raise StagewiseError(
                "A callback has changed the accumulation. Give a new stage another batch_size instead."
            )
        if isinstance(shared := self.trainer.lightning_module, SharedModule) and shared.counts_ahead:
            loaded = list(micro_batches)
            micro_batches = iter(loaded)
            with without_side_effects(shared), self.trainer.precision_plugin.train_step_context():
                shared.count_ahead(self._as_the_step_gets_them(loaded, layout.own))
        for micro, batch in zip(layout.own, micro_batches, strict=True):
            for module in self.still:
                module.training = False
            reseed(derive_seed(self.seed, "step", self.step, micro))
            last = micro == layout.own[-1]
            with self.conductor.around_micro_batch(batch):
                self.epoch_loop.run_micro_batch(batch, ends_epoch and last, validates and last)

    def _as_the_step_gets_them(self, micro_batches: Sequence[Any], numbers: range) -> Iterator[Any]:
        for micro, batch in zip(numbers, micro_batches, strict=True):
            reseed(derive_seed(self.seed, "step", self.step, micro))
            yield apply_batch_hooks(self.trainer, copy.deepcopy(batch))

    def _warn_if_modules_in_eval_mode(self) -> None:
        """The conductor does, as it knows which ones are meant to be."""

    def teardown(self) -> None:
        super().teardown()
        if self.data is not None:
            self.data.close()
