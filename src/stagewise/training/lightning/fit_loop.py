"""Lightning's fit loop, driven by the step number.

Lightning still runs every micro-batch, hook and optimizer step. Only its counting is replaced: its own resume infers
the position from micro-batch counters, and repeats or skips hooks depending on where it was interrupted. Here the step
and the data position determine everything, and checkpoints are saved only between two steps.
"""

import copy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.utilities import CombinedLoader
from typing_extensions import override

from stagewise.config.schema.settings import Settings
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import BatchLayout, DataPosition, StepBatches
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError
from stagewise.patches.replacing import replace, replaced
from stagewise.provenance.watching import validating
from stagewise.training.lightning.divided_evaluation import DividedEvaluationLoop
from stagewise.training.lightning.evaluation_loop import EvaluationLoop, EvaluationSets
from stagewise.training.lightning.internals import apply_batch_hooks
from stagewise.training.lightning.joined_metrics import JoinedMetrics
from stagewise.training.lightning.logged_values import LoggedValues
from stagewise.training.parallel.device_gathering import gather_on_device
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.process_group import ProcessGroup


class StageEvents(Protocol):
    """What the loop calls around the steps, in this order."""

    def build_training_data(self) -> TrainingData: ...

    def before_start(self) -> None:
        """The optimizers are built, and `on_train_start` is next."""

    def after_start(self) -> None: ...

    def is_over(self) -> bool: ...

    def skip_is_due(self) -> bool: ...

    def before_skip(self) -> int:
        """Return the number of steps whose data is skipped."""

    def before_step(self, batches: StepBatches) -> tuple[StepBatches, bool]:
        """Returns the same batches, and whether to validate after the step."""

    def before_micro_batches(self, micro_batches: Iterator[Any]) -> Iterator[Any]:
        """Returns the same micro-batches."""

    def around_micro_batch(self, batch: Any, ends_step: bool) -> AbstractContextManager[None]:
        """Context around a micro-batch's hooks, its forward and backward pass, and the update if it ends the step."""

    def around_validation(self) -> AbstractContextManager[None]: ...

    def between_steps(self) -> None:
        """The step is complete, including its validation and, if it ended the epoch, the epoch's end hooks."""

    def before_end(self) -> None:
        """`on_train_end` is next."""

    def around_end(self) -> AbstractContextManager[None]: ...


class _OneBatch:
    """Replaces Lightning's fetcher, which would prefetch before the reseeding."""

    def __init__(self, batch: Any, done: bool) -> None:
        self.batch = batch
        self.done = done  # whether the epoch ends with it

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0


class _GlobalResult:
    """Replaces Lightning's ClosureResult, to divide the loss by the micro-batches of all ranks rather than of one."""

    def __init__(self, processes: int) -> None:
        self.processes = processes

    def from_training_step_output(self, output: Any, normalize: int) -> ClosureResult:
        return ClosureResult.from_training_step_output(output, normalize * self.processes)


class StepLoop(_TrainingEpochLoop):
    """Runs one micro-batch at a time, and validates when it is told to."""

    def __init__(self, trainer: Trainer, max_steps: int) -> None:
        super().__init__(trainer, max_steps=max_steps)
        self.ordered = trainer.strategy if isinstance(trainer.strategy, OrderedStrategy) else None
        if self.ordered:
            replace(self.automatic_optimization, "output_result_cls", _GlobalResult(self.ordered.process_group.size))
        self.logged = LoggedValues(joins_processes=self.ordered is not None and self.ordered.has_user_hooks)
        self.metrics: JoinedMetrics | None = None  # set in the first round, if the ranks join their metrics
        self._results = self.logged
        self.validates = False  # after the current micro-batch

    @property
    @override
    def global_step(self) -> int:
        """Counts each batch once, however many optimizer steps a module with manual optimization takes."""
        total: Any = self.batch_progress.total
        return int(total.processed // self.trainer.accumulate_grad_batches)

    def run_micro_batch(self, batch: Any, ends_epoch: bool) -> None:
        fetcher: Any = _OneBatch(batch, ends_epoch)
        try:
            with self._round(self.ordered) if self.ordered else nullcontext():
                self.advance(fetcher)
        except StopIteration as error:
            if [frame.name for frame in traceback.extract_tb(error.__traceback__)][-1] != "advance":
                raise RuntimeError("A training step or one of its hooks has raised StopIteration.") from error
            raise StagewiseError(
                "on_train_batch_start returned -1, but a stage cannot skip the rest of an epoch."
            ) from None
        if self.trainer._logger_connector.should_update_logs and not self._should_accumulate():
            self.logged.unwritten.clear()

    def end_micro_batch(self, ends_epoch: bool, validates: bool) -> None:
        fetcher: Any = _OneBatch(None, ends_epoch)
        self.validates = validates
        # Lightning clears gradients for validation, but a module may be accumulating them by hand.
        module, gradients = self.trainer.lightning_module, []
        if validates and not module.automatic_optimization:
            gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
        with validating() if validates else nullcontext():
            self.on_advance_end(fetcher)
        for parameter, gradient in gradients:
            parameter.grad = gradient

    @contextmanager
    def _round(self, strategy: OrderedStrategy) -> Iterator[None]:
        """In a step's last round, join what the processes have logged before Lightning reads it."""
        rounds, connector = self.trainer.accumulate_grad_batches, self.trainer._logger_connector
        number = self.batch_progress.current.ready % rounds
        strategy.begin_round(is_first=number == 0, is_last=number == rounds - 1)
        if not self.logged.joins_processes:
            yield
            return
        self.logged.begin_round()
        self.metrics = metrics = self.metrics or JoinedMetrics(strategy.module, strategy.process_group)
        end_batch = connector.on_batch_end

        def join_and_end_batch() -> None:
            if strategy.is_last_round:
                self._join(strategy, metrics)
            end_batch()

        with metrics.noting_round(), replaced(connector, "on_batch_end", join_and_end_batch):
            yield

    def _join(self, strategy: OrderedStrategy, metrics: JoinedMetrics) -> None:
        own = list(zip(metrics.take_rounds(), self.logged.take_rounds(), strict=True))
        for by_rank in zip(*gather_on_device(strategy.process_group, own), strict=True):
            for updates, calls in by_rank:
                metrics.apply(updates)
                for call in calls:
                    call.make(self.logged, strategy.module)

    @override
    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning counts a scheduler's frequency in micro-batches, so count those of all ranks."""
        current = self.batch_progress.current
        counted = current.ready * self.ordered.process_group.size if self.ordered else current.ready
        with replaced(current, "ready", counted):
            super()._update_learning_rates(interval, update_plateau_schedulers)

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.validates

    @override
    def _should_check_val_epoch(self) -> bool:
        return False

    @override
    def _num_ready_batches_reached(self) -> bool:
        return self.batch_progress.is_last_batch

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing. Lightning would run a blocking broadcast before every micro-batch."""


class StageLoop(_FitLoop):
    """Goes through the epochs and steps of a stage, from any position in its data."""

    epoch_loop: StepLoop

    def __init__(self, trainer: Trainer, events: StageEvents, seed: int, step: int, position: DataPosition) -> None:
        super().__init__(trainer, max_epochs=trainer.fit_loop.max_epochs)
        self.epoch_loop = StepLoop(trainer, trainer.fit_loop.max_steps)
        self.events = events
        self.seed = seed
        self.step = step  # the steps done, from the start of the run
        self.position = position
        self._repeats_start_hooks = False
        self._data: TrainingData | None = None
        self.accumulation = 1  # as the trainer was last told

    def install(self) -> None:
        """Replace the trainer's own fit loop."""
        self.trainer.fit_loop = self

    @property
    def data(self) -> TrainingData:
        """The training data, once `setup_data` has built it."""
        assert self._data is not None
        return self._data

    @property
    def layout(self) -> BatchLayout | None:
        """None until the data is built."""
        return None if self._data is None else self._data.layout

    @property
    def logged(self) -> LoggedValues:
        return self.epoch_loop.logged

    @property
    def steps_per_epoch(self) -> float:
        """Infinite for a stream without a length."""
        return self.max_batches / self.trainer.accumulate_grad_batches

    def move_to(self, position: DataPosition) -> None:
        """Continue from a different position than the loop was built with."""
        self.position = position
        self._set_counters()

    def repeat_epoch_start_hooks(self) -> None:
        """Call the epoch start hooks before the next step, even in mid-epoch."""
        self._repeats_start_hooks = True

    def validate_with(self, sets: EvaluationSets, process_group: ProcessGroup, settings: Settings) -> None:
        """Set up validation during training."""
        arguments = (self.epoch_loop.val_loop, process_group, sets, settings.validation.precision)
        if process_group.size == 1:
            self.epoch_loop.val_loop = EvaluationLoop(*arguments)
        else:
            self.epoch_loop.val_loop = DividedEvaluationLoop(*arguments, in_lockstep=settings.is_sharded)
        self.trainer.validating = True
        self.epoch_loop.val_loop.setup_data()
        self.trainer.training = True

    def preview(self, micro_batches: Sequence[Any]) -> Iterator[Any]:
        """Yield copies of the next step's micro-batches as `training_step` will get them, and seed for each."""
        for micro, batch in zip(self.data.layout.local_micro_batches, micro_batches, strict=True):
            reseed(derive_seed(self.seed, "step", self.step, micro))
            yield apply_batch_hooks(self.trainer, copy.deepcopy(batch))

    @override
    def setup_data(self) -> None:
        if self._data is None:
            self._data = self.events.build_training_data()
            self.trainer.accumulate_grad_batches = self.accumulation = self._data.layout.accumulation
            self._combined_loader = CombinedLoader(self._data, "max_size_cycle")
            self._enter_epoch()

    @override
    def run(self) -> None:
        torch.set_grad_enabled(True)
        self._set_counters()
        self.events.before_start()
        reseed(derive_seed(self.seed, "start"))
        self.on_run_start()
        self.events.after_start()
        while not self.events.is_over():
            if self.events.skip_is_due():
                self._skip(self.events.before_skip())
            else:
                self._run_epoch()
        self.events.before_end()
        with self.events.around_end():
            self.on_run_end()

    def _run_epoch(self) -> None:
        """Train until the epoch ends, the stage ends or a skip is due."""
        self._enter_epoch()
        if self.position.step == 0 or self._repeats_start_hooks:
            self._call_epoch_start_hooks()
        for batches in self.data.rest_of_epoch(self.position):
            self._follow_batch_size()
            self._run_step(*self.events.before_step(batches))
            self.step += 1
            self.position = batches.position_after
            if not batches.ends_epoch:
                self.events.between_steps()
                if self.events.is_over() or self.events.skip_is_due():
                    return
        self._call_epoch_end_hooks()
        self.position = self.position.next_epoch()
        self.events.between_steps()

    def _skip(self, count: int) -> None:
        """Skip the data of `count` steps. Hooks and schedulers see only the epochs in which a step is trained."""
        has_begun = self.position.step > 0 and not self._repeats_start_hooks
        while count and not self.events.is_over():
            self._enter_epoch()
            for batches in self.data.rest_of_epoch(self.position):
                self.position, count = batches.position_after, count - 1
                if not batches.ends_epoch and (not count or self.events.is_over()):
                    break
            else:
                if has_begun:
                    self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
                    self._call_epoch_end_hooks()
                self.position, has_begun = self.position.next_epoch(), False
        self._repeats_start_hooks = self.position.step > 0 and not has_begun
        self._set_counters()

    def _run_step(self, batches: StepBatches, validates: bool) -> None:
        layout = self.data.layout
        micro_batches = self.events.before_micro_batches(batches.micro_batches)
        for micro, batch in zip(layout.local_micro_batches, micro_batches, strict=True):
            reseed(derive_seed(self.seed, "step", self.step, micro))
            is_last = micro == layout.local_micro_batches[-1]
            with self.events.around_micro_batch(batch, is_last):
                self.epoch_loop.run_micro_batch(batch, batches.ends_epoch and is_last)
            with self.events.around_validation() if validates and is_last else nullcontext():
                self.epoch_loop.end_micro_batch(batches.ends_epoch and is_last, validates and is_last)

    def _enter_epoch(self) -> None:
        self.data.enter(self.position)
        self._follow_batch_size()

    def _follow_batch_size(self) -> None:
        """Lightning counts in micro-batches, so its counters change with their number in a step."""
        if self.trainer.accumulate_grad_batches != self.accumulation:
            raise StagewiseError("A callback has changed the accumulation. Ramp loader.batch_size instead.")
        steps, accumulation = self.data.steps_per_epoch, self.data.layout.accumulation
        self.max_batches = float("inf") if steps is None else steps * accumulation
        if accumulation != self.accumulation:
            self.trainer.accumulate_grad_batches = self.accumulation = accumulation
            self._set_counters()

    def _call_epoch_start_hooks(self) -> None:
        self.epoch_loop.reset()
        reseed(derive_seed(self.seed, "epoch start", self.step))
        self.on_advance_start()
        if self._repeats_start_hooks:  # `reset` has set the counters to the epoch's start
            self._set_counters()
            self._repeats_start_hooks = False

    def _call_epoch_end_hooks(self) -> None:
        reseed(derive_seed(self.seed, "epoch end", self.step))
        with self.epoch_loop.metrics.unsynced() if self.epoch_loop.metrics else nullcontext():
            self.on_advance_end()
        self.logged.forget_restored_sums()

    def _set_counters(self) -> None:
        """Set Lightning's counters as if this process had trained all steps so far."""
        epoch_loop, accumulation = self.epoch_loop, self.trainer.accumulate_grad_batches
        optimizer = epoch_loop.automatic_optimization.optim_progress.optimizer.step
        for tracker, count in (
            (self.epoch_progress.total, self.position.epoch),
            (self.epoch_progress.current, self.position.epoch),
            (epoch_loop.batch_progress.total, self.step * accumulation),
            (epoch_loop.batch_progress.current, self.position.step * accumulation),
            (optimizer.total, self.step),
            (optimizer.current, self.position.step),
            (epoch_loop.manual_optimization.optim_step_progress.total, self.step),
        ):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
        if self.position.step:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
        epoch_loop._batches_that_stepped = self.step

    @override
    def _warn_if_modules_in_eval_mode(self) -> None:
        """Do nothing, as modules that are still in eval mode are so on purpose."""

    @override
    def teardown(self) -> None:
        super().teardown()
        if self._data is not None:
            self._data.close()
