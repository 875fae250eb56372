"""Trains one stage, in one of its processes: puts the parts together and decides what happens between steps."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

import torch

from stagewise.data.place import Place
from stagewise.data.seeds import derive, reseed
from stagewise.data.training import TrainingData
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.training import cadence, notices
from stagewise.training.curves import Curves
from stagewise.training.deadline import Deadline
from stagewise.training.finite import FiniteLoss
from stagewise.training.freezing import freeze
from stagewise.training.grafting import apply_init
from stagewise.training.loops import StageLoop
from stagewise.training.modules import build_module, user_model
from stagewise.training.origins import choose_checkpoint, open_origin
from stagewise.training.saving import Saver
from stagewise.training.shared import SharedModule
from stagewise.training.splits import Splits
from stagewise.training.state import State
from stagewise.training.stopping import Interrupted, OutOfTime, StopRequest
from stagewise.training.team import Team
from stagewise.training.trainers import build_callbacks, make_trainer
from stagewise.training.validating import EvaluationLoop, evaluation_sets, lacking

log = logging.getLogger(__name__)


class Conductor:
    def __init__(
        self,
        stage: Stage,
        team: Team,
        stop: StopRequest,
        clock: Callable[[], float] = time.monotonic,
        seconds_left: float = math.inf,
    ) -> None:
        self.stage, self.settings, self.team, self.stop, self.clock = stage, stage.settings, team, stop, clock
        settings = stage.settings
        self.deadline = Deadline(clock() + seconds_left, clock())
        self.saver = Saver(stage) if team.rank == 0 else None
        self.origin = open_origin(stage, *team.gather(choose_checkpoint(stage) if self.saver else (None, False))[0])
        self.span = cadence.Span.of(settings, self.origin.start, self.origin.start_place)
        self.module = build_module(stage)
        self.splits = Splits(settings, self.module, self.origin.place.epoch)
        self.curves = Curves(StageFolder(stage.fingerprint), self.origin.step, team.rank == 0, clock)
        self.finite = FiniteLoss()
        reseed(derive(settings.seed, "callbacks"))
        callbacks = build_callbacks(stage)
        self.trainer = make_trainer(
            stage,
            team,
            settings.trainer.precision,
            self._prepare_model,
            callbacks=[self.finite, *callbacks],
            logger=self.curves,
            log_every_n_steps=settings.trainer.log_every_steps,
            gradient_clip_val=settings.trainer.gradient_clip_val,
            gradient_clip_algorithm=settings.trainer.gradient_clip_algorithm
            if settings.trainer.gradient_clip_val
            else None,
            max_steps=-1 if self.span.end is None else self.span.end,
            max_epochs=-1 if self.span.end_place is None else self.span.end_place[0] + bool(self.span.end_place[1]),
        )
        self.loop = self.trainer.fit_loop = StageLoop(
            self.trainer, self, settings.seed, self.origin.step, self.origin.place
        )
        if settings.validation.during_training:
            self.trainer.check_val_every_n_epoch = None  # tells callbacks to act after each validation
        self.trainer.count_own_steps = self._own_steps
        self.state = State(stage, self.origin, self.trainer, self.loop, team, callbacks)
        self.validates = self.validation_is_wanted = self.validation_is_due = False
        self.saved_at = self.validated_at = clock()

    def train(self) -> None:
        """Raises Interrupted if the stage was stopped, with its state saved."""
        module = self.module
        if self.settings.trainer.compile and isinstance(module, SharedModule):
            module.model.compile()
        elif self.settings.trainer.compile:
            for name in ("log", "log_dict"):  # the compiler fails on Lightning's inspection of the hooks
                setattr(module, name, torch.compiler.disable(getattr(module, name)))
            module = torch.compile(module)  # type: ignore[assignment]
        reseed(derive(self.settings.seed, "setup"))
        try:
            self.trainer.fit(module, datamodule=self.splits.datamodule)
        except torch.OutOfMemoryError as error:
            raise StagewiseError(notices.out_of_memory(error, getattr(self.loop.data, "layout", None))) from None
        if self.saver:
            self.saver.finish(self.loop.step, self.module.state_dict())
            log.info(
                "Finished at step %d%s.",
                self.loop.step,
                ", where a callback ended it" * self.trainer.should_stop,
            )

    def _prepare_model(self) -> None:
        self.state.restore_weights()
        if self.origin.kind != "resume":
            apply_init(user_model(self.module), self.stage)
        self.loop.still = freeze(user_model(self.module), self.stage)
        self.loop.setup_data()
        if not self.module.automatic_optimization and self.trainer.accumulate_grad_batches > 1:
            raise ConfigError(
                f"{self.stage.where('loader', 'micro_batch_size')} asks for accumulation, but the module optimizes "
                "by hand, so Lightning cannot accumulate for it. Remove micro_batch_size."
            )
        reseed(derive(self.settings.seed, "optimizers"))

    def _own_steps(self) -> float:
        if self.span.end is not None:
            return self.span.end - self.span.start
        self.loop.setup_data()
        assert self.loop.data is not None
        return (self.settings.epochs or 0) * (self.loop.data.steps_per_epoch or float("inf"))

    def training_data(self) -> TrainingData:
        source_for = partial(self.splits.training, self.trainer)
        return TrainingData(
            self.settings, source_for, self.origin.place, self.team.rank, self.team.accelerator == "cuda"
        )

    def before_start(self) -> None:
        assert self.loop.data is not None
        self.state.restore_optimizers()
        steered = self._set_up_validation()
        messages = [*self.loop.data.notices(), *notices.inexactness(self.trainer, self.settings, steered)]
        if self.origin.kind == "resume":
            messages += notices.changed_conditions(self.origin.saved["conditions"], self.state.conditions())
        for message in messages:
            log.warning("%s", message)
        goal = f"step {self.span.end}" if self.span.end is not None else f"the end of {self.settings.epochs} epoch(s)"
        log.info(
            "%s step %d, to %s.",
            "Resuming at" if self.origin.kind == "resume" else "Training from",
            self.loop.step,
            goal,
        )
        if self.saver:
            # If a callback ended the stage before early, `steps` and `until_step` no longer mean the same.
            relied_on = {"validation": steered, "length": self.stage.start not in (None, self.origin.start)}
            self.saver.begin(
                self.loop.step, [name for name in relied_on if relied_on[name]], self.origin.kind == "resume"
            )

    def _set_up_validation(self) -> bool:
        """Returns whether training is steered by it."""
        section, shared = self.settings.validation, isinstance(self.module, SharedModule)
        monitors = notices.monitored_metrics(self.trainer)
        steered = any(name != "loss" for name in monitors) if shared else bool(monitors)
        steered |= (self.settings.scheduler or {}).get("interval") == "validation"
        asked = section.during_training
        if not (asked or steered):
            return False
        holder = self.splits.validation_holder(self.trainer)
        if reason := lacking(self.module, holder, self.settings, "validation"):
            if asked or shared:
                raise StagewiseError(f"This stage is to validate during training, but {reason}.")
            return False
        provide = partial(evaluation_sets, holder, self.settings, "validation", self.team, section.limit_batches)
        loop = self.loop.epoch_loop.val_loop = EvaluationLoop(self.loop.epoch_loop.val_loop, self.team, provide)
        loop.precision = section.precision
        self.trainer.validating = True
        loop.setup_data()
        self.trainer.training = self.validates = True
        return steered

    def after_start(self) -> None:
        for message in notices.modules_in_eval_mode(user_model(self.module), self.loop.still):
            log.warning("%s", message)
        for module in self.loop.still:
            module.training = False
        self.state.restore_rest()
        self.origin.checkpoint = {}  # lets go of the file
        self.saved_at = self.validated_at = self.clock()
        self.stop.defer()

    def is_over(self) -> bool:
        place = self.loop.place
        return self.trainer.should_stop or self.span.overshoot(self.loop.step, place.epoch, place.step) >= 0

    def before_step(self, place_after: Place, ends_epoch: bool) -> bool:
        assert self.loop.data is not None
        step = self.loop.step + 1
        if step % self.settings.trainer.log_every_steps == 0:
            self.finite.check_loss(self.trainer)
            rates = [
                group["lr"]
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
            or cadence.validation_is_due(section, step, place_after, ends_epoch, self.loop.data.steps_per_epoch)
        )
        return self.validation_is_due

    def between_steps(self) -> None:
        step, now, over = self.loop.step, self.clock(), self.is_over()
        self.curves.end_step(step, self.span.end, show=over or self.validation_is_due)
        if self.validation_is_due:
            self.validated_at = now
        if over:
            return
        self.deadline.note_step(now)
        stop, late, save, self.validation_is_wanted = self.team.vote(
            self.stop.requested,
            self.deadline.is_near(now),
            now - self.saved_at >= self.settings.checkpoint.every_minutes * 60 or self.deadline.wants_trial_save(now),
            now - self.validated_at >= (self.settings.validation.every_minutes or float("inf")) * 60,
        )
        if stop or late or save or cadence.checkpoint_is_due(self.settings.checkpoint, step, self.loop.place):
            self._save()
        if stop:
            log.info("Stopped at step %d, and saved. The same command carries on from here.", step)
            raise Interrupted
        if late:
            log.info("Stopped at step %d, and saved, as the job's time limit is near.", step)
            raise OutOfTime

    def before_end(self) -> None:
        """The result is the state after the last step, so that a longer stage would pass through it."""
        self._save()

    def _save(self) -> None:
        began = self.clock()
        self.finite.check_all(self.trainer)
        checkpoint = self.state.dump()
        if self.saver:
            self.curves.sync()
            self.saver.save(checkpoint)
        self.team.gather(None)  # none leaves before the file is safe
        self.saved_at = self.clock()
        self.deadline.note_save(began, self.saved_at)
