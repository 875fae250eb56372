"""Trains one stage, in one of its processes: puts the parts together and decides what happens between steps."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from stagewise.checkpoints.state_dicts import result_weights
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed, reseed
from stagewise.data.tabular.tables import TableLayout
from stagewise.errors import ConfigError, StagewiseError, carry_on
from stagewise.jobs.fit import blocks_of
from stagewise.launch.signals import Interrupted, OutOfTime, StopRequest
from stagewise.plan.stages import Stage
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.store.folders import StageFolder
from stagewise.training import data_checks, notices
from stagewise.training.control import cadence
from stagewise.training.control.deadline import Deadline
from stagewise.training.control.finite_checks import FiniteLoss, count_infinities
from stagewise.training.control.selection import Selection
from stagewise.training.lightning.evaluation_loop import EvaluationLoop, evaluation_sets, lacking
from stagewise.training.lightning.fit_loop import StageLoop
from stagewise.training.lightning.stage_trainer import build_callbacks, build_trainer, has_batch_hooks
from stagewise.training.logs.metrics_logger import MetricsLogger
from stagewise.training.logs.user_loggers import UserLoggers, build_loggers, closing_loggers
from stagewise.training.model import modes
from stagewise.training.model.building import build_module, user_model
from stagewise.training.model.freezing import freeze
from stagewise.training.model.initialization import initialize_weights
from stagewise.training.model.probe import ProbeRecorder
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.optim.ema import MovingAverage
from stagewise.training.optim.handoff import refuse_divided_closures
from stagewise.training.optim.schedules import Warmup
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.providers import SplitProviders
from stagewise.training.state.checkpoint_writer import CheckpointWriter, Save
from stagewise.training.state.start_point import choose_checkpoint, open_start_point
from stagewise.training.state.training_state import State

log = logging.getLogger(__name__)


class StageRunner:
    def __init__(
        self,
        stage: Stage,
        process_group: ProcessGroup,
        stop: StopRequest,
        clock: Callable[[], float] = time.monotonic,
        seconds_left: float = math.inf,
    ) -> None:
        self.stage, self.settings, self.process_group, self.stop, self.clock = (
            stage,
            stage.settings,
            process_group,
            stop,
            clock,
        )
        settings = stage.settings
        self.deadline = Deadline(clock() + seconds_left, clock())
        self.saver = CheckpointWriter(stage) if process_group.rank == 0 else None
        self.start_point = open_start_point(
            stage, *process_group.gather(choose_checkpoint(stage) if self.saver else (None, False))[0]
        )
        self.span = cadence.StageSpan.of(settings, self.start_point.start, self.start_point.start_position)
        self.selection = Selection(
            settings, process_group, self.start_point.selection(continued=bool(settings.continues))
        )
        self.span = self.span.extended(self.selection.extended_to)
        self.blocks = blocks_of(stage)
        self.module = build_module(stage, self.blocks)
        table = self.start_point.saved.get("table") if self.start_point.kind != "none" else None
        self.splits = SplitProviders(settings, self.module, self.blocks, process_group, table and TableLayout(**table))
        with process_group.rank_zero_first():
            self.splits.build_training(self.start_point.position.epoch)
        self.loggers = build_loggers(stage, self.start_point.step)
        self.curves = self._open_curves()
        self.finite = FiniteLoss()
        self.infinities: dict[str, int] = {}
        self.average = MovingAverage(settings.ema, user_model(self.module)) if settings.ema else None
        own = [self.finite, self.average, self.selection if settings.monitors else None]
        reseed(derive_seed(settings.seed, "callbacks"))
        callbacks = build_callbacks(stage)
        self.trainer = build_trainer(
            stage,
            process_group,
            settings.trainer.precision,
            self._prepare_model,
            callbacks=[*filter(None, own), *callbacks],
            logger=self.curves,
            log_every_n_steps=settings.trainer.log_every_steps,
            gradient_clip_val=settings.trainer.gradient_clip_val,
            gradient_clip_algorithm=settings.trainer.gradient_clip_algorithm
            if settings.trainer.gradient_clip_val
            else None,
            max_steps=-1 if self.span.end is None else self.span.end,
            max_epochs=-1
            if self.span.end_position is None
            else self.span.end_position[0] + bool(self.span.end_position[1]),
        )
        self.loop = self.trainer.fit_loop = StageLoop(
            self.trainer, self, settings.seed, self.start_point.step, self.start_point.position
        )
        if settings.validation.during_training:
            self.trainer.check_val_every_n_epoch = None  # tells callbacks to act after each validation
        self.trainer.count_own_steps = self._own_steps
        self.state = State(stage, self.start_point, self.trainer, self.loop, process_group, callbacks)
        folder = StageFolder(stage.fingerprint).path
        self.prober = ProbeRecorder(folder, self.trainer, settings.trainer) if self.saver else None
        self.warmup = Warmup(settings.warmup_steps, self.state.warmup_start(), lambda: self.loop.step)
        self.trainer.module_logger = lambda: next(iter(self.loggers), None)
        self.trainer.length_was_read = settings.selects  # its last step is validated, and may be chosen
        if isinstance(self.module, SharedModule):
            self.module.has_onlookers = bool(callbacks)
        self.validates = self.validation_is_wanted = self.validation_is_due = False
        self.saved_at = self.validated_at = self.stepped_at = clock()

    def _open_curves(self) -> MetricsLogger:
        forwarding = UserLoggers(self.stage, self.loggers) if self.saver else None
        curves = MetricsLogger(
            StageFolder(self.stage.fingerprint), self.start_point.step, self.start_point.curves, forwarding, self.clock
        )
        if packed := self.start_point.own_curve:
            curves.restore(packed)
        elif self.settings.continues:
            curves.absorb_earlier()
        return curves

    def train(self) -> None:
        """Raises Interrupted if the stage was stopped, with its state saved."""
        with closing_loggers(self.loggers):
            try:
                self._fit()
            finally:
                if self.saver:
                    self.saver.writer.shutdown()
                self.curves.writer.shutdown()
            if self.saver:
                self._finish(self.saver)

    def _finish(self, saver: CheckpointWriter) -> None:
        reached = self.loop.step
        reason = self.selection.ended_by or ("a callback" if self.trainer.should_stop else None)
        chosen = saver.finish(reached, self._best_step(), reason or "its length", self.module.state_dict())
        best = f" Its result is the best checkpoint, of step {chosen}." * (self.settings.select == "best")
        log.info("Finished at step %d%s.%s", reached, f", ended by {reason}" * bool(reason), best)

    def _best_step(self) -> int | None:
        """The step that `select: best` would make the result now."""
        steps = self.selection.steps_to_keep(self.span.start) if self.settings.select == "best" else []
        return next(iter(steps), None)

    def _fit(self) -> None:
        module = self.module
        if self.settings.trainer.compile and isinstance(module, SharedModule):
            module.model.compile()
        elif self.settings.trainer.compile:
            for name in ("log", "log_dict"):  # the compiler fails on Lightning's inspection of the hooks
                setattr(module, name, torch.compiler.disable(getattr(module, name)))
            module = torch.compile(module)  # type: ignore[assignment]
        reseed(derive_seed(self.settings.seed, "setup"))
        self.splits.seed_next_setup(self.splits.datamodule)
        # TorchScript rewrites a graph after its first runs, so the steps after a resume would round differently.
        may_be_inexact = self.trainer.strategy.root_device.type == "cuda" and not self.settings.trainer.deterministic
        try:
            with torch.jit.optimized_execution(may_be_inexact):  # type: ignore[attr-defined]
                self.trainer.fit(module, datamodule=self.splits.datamodule)
        except torch.OutOfMemoryError as error:
            raise StagewiseError(notices.out_of_memory(error, getattr(self.loop.data, "layout", None))) from None

    def _prepare_model(self) -> None:
        self.state.restore_weights()
        if self.start_point.kind != "resume":
            foreign, writes = self.start_point.kind == "foreign", self.saver is not None
            initialize_weights(
                user_model(self.module), self.stage, self.state.inherited, foreign=foreign, writes=writes
            )
        self.loop.still = freeze(user_model(self.module), self.stage)
        self.loop.still += modes.apply_modes(user_model(self.module), self.settings)
        self.infinities = count_infinities(self.module)
        has_hooks = self.settings.callbacks or self.splits.datamodule or not isinstance(self.module, SharedModule)
        watcher = self.state.watch_data() if has_hooks else None
        self.loop.setup_data()
        if watcher and self.loop.data is not None:
            self.loop.data.watch(watcher)
        if not self.module.automatic_optimization and self.trainer.accumulate_grad_batches > 1:
            raise ConfigError(
                f"{self.stage.where('loader', 'micro_batch_size')} asks for accumulation, but the module optimizes "
                "by hand, so Lightning cannot accumulate for it. Remove micro_batch_size."
            )
        reseed(derive_seed(self.settings.seed, "optimizers"))

    def _own_steps(self) -> float:
        planned = cadence.StageSpan.of(
            self.settings, self.start_point.start, self.start_point.start_position
        )  # before any extension
        if planned.end is not None:
            return planned.end - planned.start
        self.loop.setup_data()
        assert self.loop.data is not None
        return (self.settings.epochs or 0) * (self.loop.data.steps_per_epoch or float("inf"))

    def training_data(self) -> TrainingData:
        source_for = partial(self.splits.training, self.trainer)
        with self.process_group.rank_zero_first():
            return TrainingData(self.settings, source_for, self.start_point.position, self.process_group)

    def before_start(self) -> None:
        assert self.loop.data is not None
        if self.loop.data.layout.micro_batches > 1 and self.module.automatic_optimization:
            refuse_divided_closures(self.trainer)
        data_checks.compare_processes(self.loop.data, self.process_group)
        if self.state.keeps_data:
            self.loop.position = data_checks.place_to_go_on_from(self.start_point, self.loop.data)
            self.loop.set_counters()
        self.state.restore_optimizers()
        self.warmup.attach(self.trainer.optimizers)
        self.curves.begin(self.loop.step)
        steered = self._set_up_validation()
        messages = [*self.loop.data.notices(), *notices.inexactness(self.trainer, self.settings, steered)]
        if self.start_point.kind == "resume":
            messages += notices.changed_conditions(self.start_point.saved["conditions"], self.state.conditions())
        for message in messages:
            log.warning("%s", message)
        goal = f"step {self.span.end}" if self.span.end is not None else f"the end of {self.settings.epochs} epoch(s)"
        log.info(
            "%s step %d, to %s.",
            "Resuming at" if self.start_point.kind == "resume" else "Training from",
            self.loop.step,
            goal,
        )
        if self.saver:
            refuse_changed_files(self.stage)  # again, now that code and data have been read
            if (best := self._best_step()) is not None and (problem := self.saver.problem_with_best(best)):
                log.warning("Unless a later step is better, this stage cannot finish. %s", problem)
            # If a callback ended the stage before early, `steps` and `until_step` no longer mean the same.
            relied_on = {"validation": steered, "length": self.stage.start not in (None, self.start_point.start)}
            self.saver.begin(
                self.loop.step, [name for name in relied_on if relied_on[name]], self.start_point.kind == "resume"
            )

    def _set_up_validation(self) -> bool:
        """Returns whether training is steered by it."""
        section, shared = self.settings.validation, isinstance(self.module, SharedModule)
        monitors = notices.monitored_metrics(self.trainer)
        steered = any(name != "loss" for name in monitors) if shared else bool(monitors)
        steered |= any(spec["interval"] == "validation" for spec in getattr(self.module, "schedules", ()) if shared)
        asked = section.during_training or self.selection.is_needed
        if not (asked or steered):
            return False
        provider = self.splits.provider_of("validation", self.trainer)
        if reason := lacking(self.module, provider, self.settings, "validation"):
            if asked or shared:
                raise StagewiseError(f"This stage is to validate during training, but {reason}.")
            return False
        provide = partial(
            evaluation_sets, provider, self.settings, "validation", self.process_group, section.limit_batches
        )
        loop = self.loop.epoch_loop.val_loop = EvaluationLoop(
            self.loop.epoch_loop.val_loop, self.process_group, provider, provide
        )
        loop.precision = section.precision
        self.trainer.validating = True
        loop.setup_data()
        self.trainer.training = self.validates = True
        return steered

    def after_start(self) -> None:
        for message in modes.notices(user_model(self.module), self.settings, self.loop.still):
            log.warning("%s", message)
        for module in self.loop.still:
            module.training = False
        self.state.restore_rest()
        if self.average:
            self.average.start(self.state.saved_average())
        self.start_point.checkpoint = {}  # lets go of the file
        self.saved_at = self.validated_at = self.stepped_at = self.clock()
        self.stop.defer()

    def is_over(self) -> bool:
        return self.trainer.should_stop or self._reaches_end(self.loop.step, self.loop.position)

    def _reaches_end(self, step: int, position: DataPosition) -> bool:
        return self.span.overshoot(step, position.epoch, position.step) >= 0

    def before_step(self, position_after: DataPosition, ends_epoch: bool) -> bool:
        assert self.loop.data is not None
        step = self.loop.step + 1
        if self.loop.step == self.start_point.step:
            data_checks.compare_streams(position_after, self.process_group)
        if step % self.settings.trainer.log_every_steps == 0:
            self.finite.check_loss(self.trainer)
            rates = [
                group["lr"] and group["lr"] * self.warmup.factor()
                for optimizer in self.trainer.optimizers
                for group in optimizer.param_groups
                if "lr" in group
            ]
            self.curves.log_metrics(
                {"lr" if len(rates) == 1 else f"lr/{n}": rate for n, rate in enumerate(rates) if rate is not None}
            )
        section = self.settings.validation
        self.validation_is_due = self.validates and (
            self.validation_is_wanted
            or (
                self.settings.selects
                and self._reaches_end(step, position_after.next_epoch() if ends_epoch else position_after)
            )
            or cadence.validation_is_due(section, step, position_after, ends_epoch, self.loop.data.steps_per_epoch)
        )
        return self.validation_is_due

    def around_micro_batch(self, batch: Any) -> AbstractContextManager[None]:
        if self.prober is None or self.prober.probe is not None:
            return nullcontext()
        assert self.loop.data is not None
        return self.prober.recording(batch, self.loop.data.layout.micro_batch_size)

    def between_steps(self) -> None:
        step, now, settings = self.loop.step, self.clock(), self.settings
        self.selection.seconds += now - self.stepped_at
        self.stepped_at = now
        is_best = self.validation_is_due and self._judge_validation(now)
        over = self.is_over()
        self.curves.end_step(step, self._expected_end(), show=over or self.validation_is_due)
        self.validation_is_due = False
        if over:
            return
        if self.saver:
            self.saver.settle(wait=False)
        self.deadline.note_step(now)
        stop, late, trial, save, spent, self.validation_is_wanted = self.process_group.vote(
            self.stop.requested,
            self.deadline.is_near(now),
            self.deadline.wants_trial_save(now),
            now - self.saved_at >= settings.checkpoint.every_minutes * 60,
            self.selection.seconds >= (settings.stopping.max_minutes or math.inf) * 60,
            now - self.validated_at >= (settings.validation.every_minutes or math.inf) * 60,
        )
        if spent:
            self.selection.ended_by, self.trainer.should_stop = "stopping.max_minutes", True
            return
        if stop or late or trial:
            self._save(wait=True)
        elif save or is_best or cadence.checkpoint_is_due(settings.checkpoint, step, self.loop.position):
            self._save(wait=False)
        if stop:
            log.info("Stopped at step %d, and saved. To carry on, %s.", step, carry_on())
            raise Interrupted
        if late:
            log.info("Stopped at step %d, and saved, as the job's time limit is near.", step)
            raise OutOfTime

    def _judge_validation(self, now: float) -> bool:
        """Returns whether this step's checkpoint is among the best."""
        step, selection, self.validated_at = self.loop.step, self.selection, now
        selection.note(step, self.trainer.callback_metrics)
        selection.consult(step, self.span.start, self._reaches_end(step, self.loop.position))
        self.trainer.should_stop |= selection.ended_by is not None
        if selection.extended_to not in (None, self.span.end):
            log.info("The score still improves, so the stage goes on to step %d.", selection.extended_to)
            self.span = self.span.extended(selection.extended_to)
        return step in selection.steps_to_keep(self.span.start)

    def _expected_end(self) -> int | None:
        if self.span.end_position is None:
            return self.span.end
        position, in_epoch = self.loop.position, self.loop.max_batches / self.trainer.accumulate_grad_batches
        left = (self.span.end_position[0] - position.epoch) * in_epoch + self.span.end_position[1] - position.step
        return self.loop.step + int(left) if math.isfinite(left) else None

    def before_end(self) -> None:
        """The result is the state after the last step, so that a longer stage would pass through it."""
        if self.state.swa and self.settings.select == "best":
            log.warning(
                "With select: best, the result is the best checkpoint, not StochasticWeightAveraging's average."
            )
        elif self.state.swa:
            assert self.loop.data is not None
            self.state.swa.take_average(self.loop.data, self.loop.still, self.settings.seed)
        self._save(wait=True)

    def _is_result(self) -> bool:
        """Whether this step's checkpoint is the stage's result, unless a better one follows."""
        best = self._best_step()
        return self.is_over() if best is None else best == self.loop.step

    def _save(self, *, wait: bool) -> None:
        began, selection = self.clock(), self.selection
        self.finite.check_loss(self.trainer)
        own = {
            "selection": selection.dump(),
            "warmup_start": self.warmup.start,
            "exports_ema": bool(self.settings.ema and self.settings.ema.use),
            "table": self.splits.table and dataclasses.asdict(self.splits.table),
            "has_datamodule": self.splits.datamodule is not None,
            "has_batch_hooks": has_batch_hooks(self.module, self.splits.datamodule),
            "limits": {
                "max_steps": self.loop.max_steps,
                "max_epochs": self.loop.max_epochs,
                "own_steps": self._own_steps(),
            },
            "blocks": self.blocks and self.blocks.text(),
        }
        checkpoint = self.state.dump(own, self.average.weights() if self.average else None)
        if self.saver:
            keep, best = selection.steps_to_keep(self.span.start), next(iter(selection.ranked()), None)
            self.saver.save(checkpoint, Save(self.curves.sync(self.loop.step), self.infinities, keep, best), wait=wait)
        if self.prober and self._is_result():
            with self.process_group.as_single_process():
                self.prober.answer(self.loop.step, result_weights(checkpoint))
        if wait:
            self.process_group.gather(None)  # none leaves before the file is safe
        self.saved_at = self.clock()
        if wait or self.deadline.save is not None:
            self.deadline.note_save(began, self.saved_at, self.saver.longest_write if self.saver and not wait else 0)
