"""Trains one stage, in one of its processes. This file only orders the events; other modules do the work."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import nn

from stagewise.config.hub_repositories import using_pins
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import BatchLayout, StepBatches
from stagewise.data.ramped_data import DataSchedule
from stagewise.data.seeds import derive_seed, reseed
from stagewise.data.tabular.blocks import Blocks
from stagewise.plan.stages import Stage
from stagewise.provenance.watching import validating
from stagewise.store.folders import StageFolder, Store
from stagewise.store.recording import watched
from stagewise.training import notices, trainer_setup
from stagewise.training.checks.handoff_check import check_of_rebuilt_model
from stagewise.training.checks.loss_trial import choose_loss_scope
from stagewise.training.checks.resume_check import offering_keep
from stagewise.training.checks.stage_checks import StageChecks
from stagewise.training.control.controller import Controller
from stagewise.training.control.interruptions import Deadline, Interrupted, RolledBack, StopRequest
from stagewise.training.control.loss_watch import BadLoss, LossWatch
from stagewise.training.control.selection import Selection
from stagewise.training.final_weights import take_swa_average, taking_final_weights
from stagewise.training.lightning.fit_loop import StageLoop
from stagewise.training.lightning.internals import user_callbacks
from stagewise.training.lightning.stage_trainer import TrainerHooks, build_callbacks
from stagewise.training.logs.stage_logs import GradientNorm, StageLogs
from stagewise.training.model import freezing
from stagewise.training.model.adapters import add_adapter, refuse_exports_without_adapter, refuse_second_adapter
from stagewise.training.model.building import build_module
from stagewise.training.model.freezing import freeze
from stagewise.training.model.large_models import apply_recompute, blocks_to_shard
from stagewise.training.model.memory import building_memory, release_freed_memory
from stagewise.training.model.train_module import train_module
from stagewise.training.nondeterminism import KernelWatch, explaining_missing_kernels
from stagewise.training.optim.averaging import build_average
from stagewise.training.optim.optimizer_state import refuse_divided_closures
from stagewise.training.optim.schedules import WarmupStableDecay
from stagewise.training.parallel.gradient_sums import choose_gradient_sum
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.strategies import build_strategy
from stagewise.training.process_state import process_state_restored, training
from stagewise.training.providers import SplitProviders
from stagewise.training.recovery import noting_divergence, roll_back
from stagewise.training.state import data_checks
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.training.state.checkpointer import Checkpointer
from stagewise.training.state.handoff import Handoff
from stagewise.training.state.resume import Resume
from stagewise.training.state.start_point import find_start_point, open_curves
from stagewise.training.state.step_provenance import recorder_for, with_code_of_whole_stage
from stagewise.training.state.training_state import TrainingState
from stagewise.training.validation import set_up_validation, steers_by_validation
from stagewise.user_state.snapshot import Snapshot

log = logging.getLogger(__name__)


def run_stage(
    store: Store,
    stage: Stage,
    process_group: ProcessGroup,
    stop: StopRequest,
    clock: Callable[[], float] = time.monotonic,
    seconds_left: float = math.inf,
) -> None:
    """Train the stage to its end, or raise Interrupted with its state saved. The caller holds the stage's lock."""
    folder, time_limit = store.folder(stage.fingerprint), clock() + seconds_left
    stage = with_code_of_whole_stage(folder, stage)
    with (
        watched(store, stage, folder.checkpoint),
        training(),
        offering_keep(folder, stage, process_group),
        explaining_missing_kernels(folder, stage),
        noting_divergence(folder, stage),
    ):
        while True:
            with suppress(RolledBack), process_state_restored(), using_pins(store.pinned_folder):
                StageRunner(folder, stage, process_group, stop, clock, time_limit).train()
                return
            gc.collect()  # so that the device does not hold two models


class StageRunner:
    """The methods are listed in call order: by `run_stage`, then by the trainer, then by the loop."""

    def __init__(
        self,
        folder: StageFolder,
        stage: Stage,
        process_group: ProcessGroup,
        stop: StopRequest,
        clock: Callable[[], float] = time.monotonic,
        time_limit: float = math.inf,
    ) -> None:
        """Find the stage's start point and build its parts. `time_limit` is measured on `clock`."""
        settings = stage.settings
        self.stage = stage
        self.process_group = process_group
        deadline = Deadline(time_limit, clock())
        if settings.is_sharded:
            release_freed_memory()
        self.start_point = start = find_start_point(folder, stage, process_group)
        recorder = recorder_for(folder, stage, start.step) if process_group.rank == 0 else None
        process_group.barrier()  # no rank may write to the data files before the recorder has seen them
        self.kernel_watch = KernelWatch(folder, stage, process_group)
        blocks = Blocks.load(folder.blocks) if stage.blocks else None
        self.module = build_module(stage, blocks)
        resumed = start.saved if start.is_resume else None
        gradient_sum = choose_gradient_sum(settings.trainer, process_group.accelerator, resumed)
        self.train_module = train_module(self.module)
        has_user_hooks = bool(settings.callbacks) or self.train_module.has_user_hooks
        strategy = build_strategy(settings.trainer, process_group, gradient_sum, has_user_hooks=has_user_hooks)
        in_order = isinstance(strategy, OrderedStrategy) and self.module.automatic_optimization
        selection = Selection(settings, process_group, start.selection(), in_order=in_order)
        self.controller = Controller(stage, start.span(), selection, process_group, stop, deadline, clock)

        self.providers = SplitProviders(settings, self.module, blocks, process_group, start.table_layout())
        with process_group.rank_zero_first():
            self.providers.build_training(start.position.epoch)
        curves = open_curves(folder, stage, start) if process_group.rank == 0 else None
        self.logs = StageLogs.open(folder, stage, start.step, curves, clock)

        saved_losses = resumed.losses if resumed else {}
        self.loss_watch = LossWatch(stage.recovery, process_group, saved_losses, in_order=in_order)
        self.average = average = build_average(stage, self.train_module.model)
        configured = build_callbacks(stage)
        self.gradient_norm = GradientNorm(self.logs_tokens)
        callbacks: list[Callback] = [self.loss_watch, self.gradient_norm]
        if average:
            callbacks.append(average)
        if settings.monitors:
            callbacks.append(selection)
        hooks = TrainerHooks(self.after_setup, self.count_own_steps, self.logs.module_logger, settings.tokens)
        callbacks += configured
        self.trainer = trainer_setup.build_training_trainer(
            folder, settings, process_group, self.controller.span, hooks, callbacks, self.logs.logger, strategy
        )
        self.kernel_watch.install(self.trainer)
        self.loop = StageLoop(self.trainer, self, settings.seed, start.step, start.position)

        context = AttemptContext(
            folder, stage, start, process_group, self.module, self.trainer, self.loop, gradient_sum
        )
        self.state = TrainingState(context, self.providers, configured, selection, average, self.loss_watch)
        self.restorer = Resume(self.state) if start.is_resume else Handoff(self.state)
        self.checks = StageChecks(self.state)
        self.checkpointer = Checkpointer(
            self.state, self.controller, self.logs.writer, recorder, self.checks.probe.answer
        )
        # A rollback rebuilds the stage in this process, so globals must be reset to their initial values.
        roots = {"": self.module, **user_callbacks(self.trainer)} if stage.recovery else {}
        self.globals_as_built = Snapshot(roots, only_shared=True)
        self.kept_in_eval: list[nn.Module] = []  # even if a hook calls `train()`
        self.validates = False
        self.interruption: type[Interrupted] | None = None  # set once the checkpoint for a stop is saved

    def train(self) -> None:
        try:
            with self.logs.closing():
                try:
                    with self.checkpointer.closing(), freezing.noting_eval_calls():
                        trainer_setup.fit(self.trainer, self.loop, self.providers)
                except BadLoss as bad:
                    if self.interruption:  # the next attempt will hit the same loss
                        raise self.interruption from None
                    self.globals_as_built.restore()
                    self.checkpointer.raise_failed_write()
                    roll_back(self.state.context, bad, self.loss_watch.highest)
                self.checkpointer.finish()
        finally:
            if self.interruption:  # srun kills all nodes soon after one exits, and a logger may be slow to close
                self.process_group.barrier()

    def after_setup(self) -> None:
        """Give the model its weights, freeze what is not to train, shard it, and build the loaders."""
        stage = self.stage
        with building_memory(stage.settings):
            model = self._load_weights()
            self.kept_in_eval = freeze(model, stage) + freezing.apply_modes(model, stage.settings)
            self.kept_in_eval += self.train_module.modules_without_dropout()
            self.checkpointer.note_first_weights()
        apply_recompute(self.module, stage)
        if stage.settings.is_sharded:
            self.trainer.strategy.shard(blocks_to_shard(self.module, stage))  # type: ignore[attr-defined]
        self.state.data.build_loaders()
        self.state.ramps.check_data()
        trainer_setup.refuse_manual_accumulation(stage, self.module, self._largest_layout())
        reseed(derive_seed(stage.settings.seed, "optimizers"))  # Lightning builds them next

    def _load_weights(self) -> nn.Module:
        """Load the weights and return the model, which `adapter` may have wrapped."""
        refuse_second_adapter(self.train_module.model, self.stage)
        self.state.ramps.note_model_as_built()
        self.restorer.after_setup()
        if self.stage.settings.adapter:  # does nothing if the adapter came with the checkpoint
            add_adapter(self.module, self.stage)
            refuse_exports_without_adapter(self.train_module.model, self.stage)
            if self.average:
                self.average.model = self.train_module.model
            self.state.track_attributes()
        return self.train_module.model

    def build_training_data(self) -> TrainingData:
        settings, start = self.stage.settings, self.start_point
        schedule = DataSchedule(settings.ramps, start.step, self.state.planned_skips)
        source_for = partial(self.providers.training_source, self.trainer)
        with self.process_group.rank_zero_first():
            return TrainingData(settings, source_for, start.position, self.process_group, schedule, start.settings)

    def _largest_layout(self) -> BatchLayout:
        data, span = self.loop.data, self.controller.span
        if (sizes := data.schedule.batch_sizes) is None:
            return data.layout
        return data.layouts(int(max(map(sizes.at, sizes.steps_within(self.loop.step, span.end)))))

    def count_own_steps(self) -> float:
        """Return the stage's number of steps, before any extension. `configure_optimizers` may ask for it."""
        span = self.controller.planned_span
        if span.tokens:
            return math.inf
        if span.end is not None:
            return span.end - span.start
        self.loop.setup_data()
        start = self.start_point.stage_start_position
        return self.loop.data.steps_in_epochs(start, span.start, self.stage.settings.epochs or 0)

    def before_start(self) -> None:
        """Restore the optimizers, set up validation, and tell the user what to expect."""
        is_divided = self._largest_layout().micro_batches > 1
        if is_divided and self.module.automatic_optimization:
            refuse_divided_closures(self.trainer)
        trainer_setup.unscale_before_clipping(self.trainer)
        data_checks.compare_processes(self.loop.data, self.process_group)
        self.restorer.after_optimizers()
        self.state.step_settings.attach(self.trainer, self.state.optimizers_as_built, self.train_module.model)
        self.logs.begin(self.loop.step)
        choose_loss_scope(self.state.context, is_divided=is_divided)
        with validating():
            self.validates = set_up_validation(self.trainer, self.loop, self.providers)
        is_steered = self.validates and steers_by_validation(self.trainer)
        notices.announce_differences(self.state.context, self.providers.provider, validates=self.validates)
        notices.announce_start(self.state.context, self.controller.span, steered_by_validation=is_steered)
        self.checks.is_steered_by_validation = is_steered
        self.checkpointer.begin(validates=self.validates, steered_by_validation=is_steered)

    def after_start(self) -> None:
        """Restore what the start hooks may have reset."""
        freezing.train_pretrained_parts(self.train_module.model, self.stage.settings)
        freezing.keep_in_eval(self.kept_in_eval)
        check_rebuilt_model = check_of_rebuilt_model(self.state.context)
        writer = self.checkpointer.writer
        self.checks.resume.begin(is_edited=bool(writer and writer.recorder.edits))
        self.restorer.after_start_hooks()
        if not self.start_point.is_resume:
            self.train_module.take_starting_weights()
        self.start_point.release()
        check_rebuilt_model()
        self.state.ramps.attributes.reset_ended()
        self.checks.resume.after_restoring(self.state.attributes.iterators)
        self.controller.start()

    def is_over(self) -> bool:
        return self.trainer.should_stop or self.controller.is_over(self.loop.step, self.loop.position)

    def skip_is_due(self) -> bool:
        return self.loop.step in self.state.planned_skips and self.loop.step not in self.state.skipped

    def before_skip(self) -> int:
        """Record the skip, and return the number of steps whose data is skipped."""
        self._check_losses()
        count = self.state.skipped[self.loop.step] = self.state.planned_skips[self.loop.step]
        log.info("Skipping the data of %d step(s) after step %d.", count, self.loop.step)
        return count

    def before_step(self, batches: StepBatches) -> tuple[StepBatches, bool]:
        """Apply the ramps, and log the learning rates if a row is due. Also returns whether to validate afterwards."""
        step, position_after, ends_epoch = self.loop.step + 1, batches.position_after, batches.ends_epoch
        self.kernel_watch.listen()
        self.state.ramps.before_step()
        self.state.tokens.begin_step()
        if self.stage.settings.tokens:
            batches = batches._replace(micro_batches=self._count_tokens(list(batches.micro_batches)))
        if self.loop.step == self.start_point.step:
            data_checks.compare_streams(position_after, self.process_group)
        has_row = step % self.stage.settings.trainer.log_every_steps == 0
        if has_row:
            self.loss_watch.finite_loss.check_loss(self.trainer)
            self.logs.log_learning_rates(self.state.step_settings.rates(self.trainer.optimizers))
        epoch_steps = self.loop.data.steps_per_epoch
        validates = self.validates and self.controller.plan_validation(step, position_after, ends_epoch, epoch_steps)
        self.loss_watch.begin_step(step, self.loop.position, waits_anyway=has_row or validates or ends_epoch)
        is_last = self.controller.is_over(step, position_after.next_epoch() if ends_epoch else position_after)
        self.checks.before_step(validates=validates, is_last=is_last)
        return batches, validates

    def _count_tokens(self, micro_batches: list[Any]) -> Iterator[Any]:
        """The step's tokens decide whether it is the last, and the rates of a WarmupStableDecay."""
        before, after = self.state.tokens.count_ahead(micro_batches)
        self.controller.note_tokens(self.loop.step + 1, before, after)
        for config in self.trainer.lr_scheduler_configs if self.trainer.schedule_read_length else ():
            if isinstance(config.scheduler, WarmupStableDecay) and config.scheduler.steps == self.stage.settings.tokens:
                config.scheduler.go_by_tokens(before, after)
        return iter(micro_batches)

    def before_micro_batches(self, micro_batches: Iterator[Any]) -> Iterator[Any]:
        return self.train_module.before_micro_batches(micro_batches, self.loop.preview)

    def around_micro_batch(self, batch: Any, ends_step: bool) -> AbstractContextManager[None]:
        self.state.tokens.count(batch)
        freezing.keep_in_eval(self.kept_in_eval)
        checks = (
            self.checks.around_micro_batch(batch, ends_step=ends_step) if self.checks.checks_step else nullcontext()
        )
        return self._with_ramped_data(checks) if self.state.ramps.of_data else checks

    @contextmanager
    def _with_ramped_data(self, inner: AbstractContextManager[None]) -> Iterator[None]:
        with self.state.ramps.around_micro_batch(), inner:
            yield

    @contextmanager
    def around_validation(self) -> Iterator[None]:
        if self.interruption:
            raise self.interruption
        with self.kernel_watch.validating(self._depends_on_validation), self.checks.around_validation():
            yield

    def _depends_on_validation(self) -> bool:
        return (
            self.checks.is_steered_by_validation or self.stage.settings.selects or self.state.dependence.on_validation
        )

    def logs_tokens(self) -> bool:
        """Whether the current step logs its token count and gradient norm."""
        is_due = (self.loop.step + 1) % self.stage.settings.trainer.log_every_steps == 0
        return is_due and self.state.tokens.has_tokens

    def between_steps(self) -> None:
        """Score the step's validation, write its metrics row, and save or stop if that is due."""
        if self.interruption:
            self._stop_unless_tracing()
            return
        step, position = self.loop.step, self.loop.position
        validated = self.controller.note_step()
        if validated and self.controller.judge_validation(step, position, self.trainer.callback_metrics):
            self.trainer.should_stop = True
        end = self.controller.expected_end(step, position, self.loop.steps_per_epoch, self.loop.data.layout.batch_size)
        has_row = step % self.stage.settings.trainer.log_every_steps == 0
        if usage := self.state.tokens.usage(is_due=has_row or self.controller.span.is_over(step, position)):
            self.logs.log_usage(usage, self.gradient_norm.take(), has_row=has_row)
        if has_row:
            self.logs.logger.log_metrics(self.state.ramps.row())
        self.logs.end_step(step, self.stage.stops_at or end, show=validated or self.is_over())
        if self.is_over():
            return
        self.checkpointer.raise_failed_write()
        decision = self.controller.decide(step, position, validated, end)
        if decision.ends_stage:
            self.trainer.should_stop = True
        if decision.saves:
            self._check_losses()
            self.checkpointer.save(wait=decision.waits_for_save)
            self.checks.resume.note_save()
        if decision.interruption:
            notices.announce_stop(step, decision.interruption)
            self.interruption = decision.interruption
            self._stop_unless_tracing()

    def _stop_unless_tracing(self) -> None:
        """Stop, unless a step is still to be traced for the resume check. Steps after the last save are discarded."""
        assert self.interruption is not None
        has_next_step = self.checks.resume.traces_next_step and not (self.is_over() or self.skip_is_due())
        if not (has_next_step and self.process_group.from_rank(0, self.controller.has_time_for_step)):
            raise self.interruption

    def _check_losses(self) -> None:
        """Raise if a step so far was bad. On a GPU, this waits for the device."""
        self.loss_watch.finite_loss.check_loss(self.trainer)
        self.loss_watch.read()

    def before_end(self) -> None:
        """Save the result: the state right after the last step, from which a longer stage could continue."""
        self._check_losses()
        stops_early = not (self.trainer.should_stop or self.controller.span.is_over(self.loop.step, self.loop.position))
        if (swa := self.state.swa) and not stops_early:
            take_swa_average(swa, self.stage.settings, self.loop.data, self.kept_in_eval)
        self.checkpointer.save(wait=True, is_last=True)

    def around_end(self) -> AbstractContextManager[None]:
        return taking_final_weights(self.checkpointer)
