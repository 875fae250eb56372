"""Restores the optimizers with all that belongs to them: schedulers, the gradient scaler, warm-up and gradients."""

from typing import Any

from stagewise.checkpoints.stage_entry import BuiltOptimizer
from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest, optimizer_specs
from stagewise.plan.stages import scheduler_key
from stagewise.training.lightning.internals import restore_precision_plugin
from stagewise.training.model.shared_module import SharedModule, spans_stage
from stagewise.training.optim import foreign, handoff
from stagewise.training.optim.schedules import Warmup
from stagewise.training.state.callback_state import CallbackState
from stagewise.training.state.parts import Fields, StateContext, StatePart
from stagewise.weights.sources.stage_inputs import open_input


class OptimizerState(StatePart):
    """Saves how they were built, by which a new stage sees what it changes. Lightning saves their states."""

    def __init__(self, context: StateContext, callbacks: CallbackState) -> None:
        super().__init__(context)
        self.callbacks = callbacks
        self.built: list[BuiltOptimizer] = []

    def restore_after_optimizers(self) -> None:
        context, start_point, trainer = self.context, self.context.start_point, self.context.trainer
        self.built = handoff.as_built(trainer, self._schedule_identities())
        if start_point.kind == "foreign":
            source = str(context.stage.settings.continues)
            foreign.take_over(trainer, open_input(context.folder.store, context.stage, source))
        elif start_point.is_resume:
            self._resume()
        elif start_point.continues and start_point.step > 0:
            self._hand_over()

    def _resume(self) -> None:
        trainer, start_point = self.context.trainer, self.context.start_point
        if self.callbacks.swa_has_begun:  # the saved scheduler is that callback's
            start_point.checkpoint["lr_schedulers"] = []
        handoff.resume(trainer, start_point.checkpoint, start_point.saved.parameter_names)
        restore_precision_plugin(trainer, start_point.checkpoint)

    def _hand_over(self) -> None:
        trainer, start_point = self.context.trainer, self.context.start_point
        if start_point.changes_adapter:  # a fresh one has the names of the one before
            for saved in start_point.checkpoint["optimizer_states"]:
                saved["state"] = {}
        handoff.hand_over(
            trainer,
            start_point.checkpoint,
            start_point.saved.parameter_names,
            start_point.saved.optimizers,
            self.built,
            other_model=start_point.changes("model"),
            restarted=self._schedulers_given_the_length(),
        )
        restore_precision_plugin(trainer, start_point.checkpoint)

    def _schedule_identities(self) -> list[str | None]:
        """For each scheduler, a text that is equal in the stages through which it goes on; None if only it can tell."""
        module, trainer = self.context.module, self.context.trainer
        only_this_stage = f"from step {self.context.start_point.stage_start}"
        if isinstance(module, SharedModule):
            scopes = optimizer_specs(self.context.stage.counted).values()
            specs = [scope["scheduler"] for scope in scopes if scope["scheduler"]]
            return [digest(spec) + only_this_stage if spans_stage(spec) else digest(spec) for spec in specs]
        return [only_this_stage if trainer.own_steps_were_read else None for _ in trainer.lr_scheduler_configs]

    def _schedulers_given_the_length(self) -> list[int]:
        """The numbers of the schedulers that get `${steps}` or `${epochs}`, and so start again in each stage."""
        module, stage = self.context.module, self.context.stage
        if isinstance(module, SharedModule):
            names = [name for name, spec in module.optimizer_specs.items() if spec["scheduler"]]
            return [number for number, name in enumerate(names) if stage.reads_length(scheduler_key(name))]
        if not stage.reads_length("model"):
            return []
        configs, length = self.context.trainer.lr_scheduler_configs, self.context.start_point.length
        numbers = [number for number, config in enumerate(configs) if length in handoff.numbers_in(config.scheduler)]
        for number, config in enumerate(configs):
            if number not in numbers and self._may_hide_the_length(number, config.scheduler):
                raise StagewiseError(
                    f"{stage.where('model')} gets the stage's length, and its {type(config.scheduler).__name__} does "
                    "not show whether it depends on that. To start the schedule again in each stage, take its length "
                    "from trainer.estimated_stepping_batches. To let it go on, write the length as a number."
                )
        return numbers

    def _may_hide_the_length(self, number: int, scheduler: Any) -> bool:
        """Whether a scheduler looks like its parent's, although it may have been built for this stage's length."""
        saved = self.context.start_point.saved
        before, now = (
            [optimizer["schedulers"].get(number) for optimizer in built] for built in (saved.optimizers, self.built)
        )
        if before != now:  # so it starts again anyway
            return False
        had_same_length = not saved.limits or saved.limits["own_steps"] == self.context.trainer.limits()["own_steps"]
        return had_same_length or handoff.has_hidden_settings(scheduler)

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        trainer = self.context.trainer
        built: list[Any] = self.built
        if self.callbacks.swa_has_begun:  # a later stage cannot go on with that callback's schedule
            built = [{**optimizer, "schedulers": {0: "SWALR"}} for optimizer in built]
        return {
            "optimizers": built,
            "parameter_names": [handoff.parameter_names(trainer, optimizer) for optimizer in trainer.optimizers],
        }


class WarmupState(StatePart):
    """The step at which warm-up began. It starts with the optimizer or when its length changes, not in each stage."""

    def __init__(self, context: StateContext) -> None:
        super().__init__(context)
        start_point = context.start_point
        goes_on = start_point.continues and not start_point.changes("warmup_steps")
        start = start_point.saved.warmup_start if goes_on else start_point.stage_start
        self.warmup = Warmup(context.stage.settings.warmup_steps, start, lambda: context.loop.step)

    def restore_after_optimizers(self) -> None:
        self.warmup.attach(self.context.trainer.optimizers)

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {"warmup_start": self.warmup.start}


class GradientState(StatePart):
    """The gradients that a module is accumulating by hand, over several steps."""

    def restore_after_start(self) -> None:
        start_point = self.context.start_point
        if not start_point.continues or start_point.changes_adapter:
            return
        for name, parameter in self.context.module.named_parameters():
            if name in start_point.saved.gradients and parameter.requires_grad:
                parameter.grad = start_point.saved.gradients[name].to(parameter, copy=True)

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        module = self.context.module
        if module.automatic_optimization:
            return {"gradients": {}}
        return {
            "gradients": {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
        }
