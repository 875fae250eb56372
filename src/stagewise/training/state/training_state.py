"""What a stage keeps track of beside Lightning's own state, and the checkpoint that holds both.

resume.py and handoff.py decide what is restored, and when. The steps that they have in common are methods here.
"""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from stagewise.checkpoints.codec import encode, encode_hyperparameters
from stagewise.checkpoints.stage_entry import (
    EMA_KEY,
    ENTRY_KEY,
    BuiltOptimizer,
    ProcessState,
    SavedAttributes,
    StageEntry,
)
from stagewise.errors import StagewiseError, some_of
from stagewise.nested import tree_leaves
from stagewise.plan.fingerprints import data_identity, digest, optimizer_specs
from stagewise.plan.rollbacks import skipped_steps
from stagewise.provenance.made_from import Division
from stagewise.store.records import FORMAT
from stagewise.training.control.loss_watch import LossWatch
from stagewise.training.control.selection import Selection
from stagewise.training.lightning.internals import (
    dump_checkpoint,
    has_batch_hooks,
    restore_callback_metrics,
    restore_callbacks,
    stateless_callbacks,
)
from stagewise.training.lightning.stock_callbacks import SwaAdapter, fit_stock_callbacks
from stagewise.training.model.pretrained_parts import pretrained_parts
from stagewise.training.model.shared_module import spans_stage
from stagewise.training.optim import optimizer_state
from stagewise.training.optim.averaging import Average
from stagewise.training.optim.schedules import Warmup
from stagewise.training.optim.step_settings import StepSettings
from stagewise.training.providers import SplitProviders
from stagewise.training.state import data_checks, omitted_weights
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.training.state.data_state import DataState
from stagewise.training.state.ramp_state import RampState
from stagewise.training.state.token_counter import TokenCounter
from stagewise.user_state.owners import OPTIMIZER
from stagewise.user_state.plain_values import WITH_STATE_DICT, holds_module
from stagewise.user_state.tracker import AttributeTracker
from stagewise.user_state.user_code import is_users
from stagewise.weights.loading.key_forms import own_names
from stagewise.weights.loading.matching import load_state

log = logging.getLogger(__name__)

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class DependenceState:
    """What the result is known to depend on. It applies to the whole stage, and so survives a resume."""

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.division: Division | None = None
        self.on_validation = False

    @property
    def is_settled(self) -> bool:
        """Whether the result depends on both micro-batch size and process count, so that no check can find more."""
        return self.division is not None and self.division.processes is not None

    def depend_on_division(self, reason: str, on_processes: bool) -> bool:
        """Record a dependence on how the batch is divided. Return whether it is new."""
        layout, is_prebatched = (
            self.context.loop.data.unramped_layout,
            self.context.loop.data.source.parts[0].prebatched,
        )
        if self.is_settled or (not on_processes and (self.division or is_prebatched)):
            return False
        if on_processes and self.context.stage.changes_size:
            raise StagewiseError(
                f"{self.context.stage.where('resources', 'nodes')} is a range, but the result depends on the number of "
                f"processes, as {reason}. Write one number of nodes."
            )
        self.division = Division(
            reason=reason,
            batch_size=layout.batch_size,
            micro_batch_size=None if is_prebatched else layout.micro_batch_size,
            processes=layout.processes if on_processes else None,
        )
        return True


class TrainingState:
    """A stage's state. A new instance has inherited nothing yet."""

    left_out: omitted_weights.OmittedWeights  # from `note_model_as_built` on
    attributes: AttributeTracker  # first tracks the start hooks' changes, then training's

    def __init__(
        self,
        context: AttemptContext,
        providers: SplitProviders,
        callbacks: list[Callback],
        selection: Selection,
        average: Average | None,
        loss_watch: LossWatch,
    ) -> None:
        """`callbacks` are those of the config, in its order."""
        settings = context.stage.settings
        self.context = context
        self.callbacks = callbacks
        self.selection = selection
        self.average = average
        self.loss_watch = loss_watch
        self.data = DataState(context, providers)
        self.tokens = TokenCounter(context)
        self.dependence = DependenceState(context)
        self.warmup = Warmup(settings.warmup_steps, context.start_point.stage_start)
        self.step_settings = StepSettings(context.stage, self.warmup, lambda: context.loop.step)
        self.ramps = RampState(context)
        specs = zip(callbacks, context.stage.fingerprinted.callbacks, strict=True)
        self.callback_digests = {callback.state_key: digest(spec) for callback, spec in specs}
        self.swa: SwaAdapter | None = None
        self.optimizers_as_built: list[BuiltOptimizer] = []
        self.set_by_start_hooks: SavedAttributes = {}
        self.hooks_at_start: dict[str, int] = {}
        # By step, how many steps' data to skip after it. A skip comes after its step's checkpoint, so that checkpoint
        # is valid with and without the skip.
        self.planned_skips = skipped_steps([*settings.skip, *context.start_point.rollbacks])
        self.skipped: dict[int, int] = {}
        self.length_was_read = self.schedule_read_length = False  # in an earlier attempt; see `StageEntry`
        self.unsaved_hyperparameters: set[str] = set()  # those that were already logged

    def note_model_as_built(self) -> None:
        """Start tracking changes. Call this before anything is loaded into the model."""
        self.track_attributes()
        self.left_out = omitted_weights.OmittedWeights(self.context.module)

    def track_attributes(self) -> None:
        """Only changes from here on are saved."""
        self.attributes = _attribute_tracker(self.context)

    def prepare_saved_weights(self) -> None:
        """Add the weights that the module leaves out of its state dict, and give parameters their current names."""
        start, parameters = self.context.start_point, dict(self.context.module.named_parameters())
        omitted_weights.refuse_changed_constructor(self.context.train_module.model, start.saved)
        self.left_out.restore(start.checkpoint["state_dict"], start.saved)
        for groups in (*start.saved.parameter_names, *(optimizer["names"] for optimizer in start.saved.optimizers)):
            for names in groups:  # the saved ones may be those of a compiled or pruned model
                renamed = own_names(names, parameters)
                names[:] = [renamed.get(name, name) for name in names]

    def callbacks_with_same_settings(self) -> list[str]:
        """The state keys of the checkpoint's callbacks whose settings have not changed."""
        start = self.context.start_point
        keys = dict.fromkeys([*start.checkpoint["callbacks"], *start.saved.callbacks])
        return [key for key in keys if start.saved.callbacks.get(key) == self.callback_digests.get(key)]

    def restore_callbacks(self, keys: Collection[str] | None) -> None:
        """Set up the callbacks, and load the states with these keys. None also skips `on_load_checkpoint`."""
        trainer, checkpoint = self.context.trainer, self.context.start_point.checkpoint
        fit_stock_callbacks(trainer, self.context.stage)
        if keys is not None:
            checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if key in keys}
            restore_callbacks(trainer, checkpoint)
        self.swa = SwaAdapter.take_over(trainer)

    @property
    def swa_has_begun(self) -> bool:
        """Whether `StochasticWeightAveraging` has replaced the scheduler with its own."""
        return self.swa is not None and self.swa.has_begun

    def note_optimizers_as_built(self) -> None:
        """Describe the optimizers before any state is loaded. The next stage compares its own with this description."""
        trainer, this_stage = self.context.trainer, f"from step {self.context.start_point.stage_start}"
        specs = [scope["scheduler"] for scope in optimizer_specs(self.context.stage.fingerprinted).values()]
        schedules: list[str | None] = [
            digest(spec) + (this_stage if spans_stage(spec) else "") for spec in specs if spec
        ]
        if not schedules:  # a LightningModule's own schedulers are described only by their state
            schedules = [this_stage if trainer.own_steps_were_read else None for _ in trainer.lr_scheduler_configs]
        self.optimizers_as_built = optimizer_state.as_built(trainer, schedules)

    def note_start_hooks(self) -> None:
        """Record what the start hooks have set. Evaluation needs that, and calls no such hook."""
        self.set_by_start_hooks = self.attributes.changes()
        self.hooks_at_start = gradient_hooks(self.context.module)
        self.track_attributes()

    def reload_weights(self) -> None:
        checkpoint = self.context.start_point.checkpoint
        # Lightning's weight averaging keeps the weights that train under a key of its own.
        load_state(self.context.module, checkpoint.get("current_model_state", checkpoint["state_dict"]))

    def restore_attributes(self, attributes: SavedAttributes, *, other_model: bool = False) -> None:
        from_cpu = self.context.start_point.saved.conditions["device"] == "cpu"
        self.attributes.restore(attributes, self.context.module.device, other_model=other_model, from_cpu=from_cpu)

    def restore_logged_values(self, *, other_model: bool = False) -> None:
        """Restore what the module has logged with `self.log` since the last metrics row."""
        context, saved = self.context, self.context.start_point.saved
        own, rank = context.saved_for_process, context.process_group.rank
        if context.loop.position.step:  # in the middle of an epoch
            is_new_rank = rank >= len(saved.processes)
            if saved.matches_single_process():  # each rank has saved the sums of all
                is_new_rank = rank > 0 and not context.loop.logged.joins_processes
            sums = {} if is_new_rank else own.epoch_sums
            context.loop.logged.restore(sums, {} if other_model else own.logged, context.trainer)
            if other_model:  # so that what a hook derives from the model's arguments is current
                context.loop.repeat_epoch_start_hooks()
        restore_callback_metrics(context.trainer, own.metrics)

    def restore_gradients(self) -> None:
        """Restore the gradients that a module with manual optimization accumulates over several steps."""
        saved = self.context.start_point.saved.gradients
        for name, parameter in self.context.module.named_parameters():
            if name in saved and parameter.requires_grad:
                parameter.grad = saved[name].to(parameter, copy=True)

    def checkpoint(self) -> dict[str, Any]:
        """Return the whole checkpoint except for the curves. All ranks call this, and rank 0's is written."""
        own = self._state_of_process()  # before any `on_save_checkpoint` has run
        checkpoint = dump_checkpoint(self.context.trainer)
        checkpoint[ENTRY_KEY] = self._entry(checkpoint, own).plain()
        encoded = {key: self._encode(key, value) for key, value in checkpoint.items()}
        # These are read without `decode`. They hold no secret, but may hold a string that equals one.
        encoded[ENTRY_KEY].update({key: checkpoint[ENTRY_KEY][key] for key in ("stage", "config", "blocks")})
        return encoded

    def _state_of_process(self) -> ProcessState:
        logged, metrics = self.context.loop.logged, self.context.trainer.callback_metrics
        return ProcessState(
            data=self.data.changes.dump() if self.data.changes else None,
            iterators=self.attributes.iterators(),
            attributes=self.attributes.changes(),
            epoch_sums=logged.sums(),
            logged=logged.entries(),
            metrics={name: value.detach().cpu() for name, value in metrics.items()},
        )

    def _entry(self, checkpoint: dict[str, Any], own: ProcessState) -> StageEntry:
        context, providers, division = self.context, self.data.providers, self.dependence.division
        stage, start = context.stage, context.start_point
        module, trainer, loop = context.module, context.trainer, context.loop
        gather = context.process_group.gather
        data_checks.compare_streams_so_far(loop.data, loop.position, context.process_group)
        optimizers: list[Any] = [
            {**built, "class_in_use": optimizer_state.class_of(in_use)}
            for built, in_use in zip(self.optimizers_as_built, trainer.optimizers, strict=False)
        ]
        if self.swa_has_begun:  # a later stage cannot continue that callback's schedule
            optimizers = [{**optimizer, "schedulers": {0: "SWALR"}} for optimizer in optimizers]
        accumulating = () if module.automatic_optimization else module.named_parameters()
        new_hooks = [name for name, count in gradient_hooks(module).items() if count > self.hooks_at_start.get(name, 0)]
        by_users_code = any(gather(self.length_was_read or trainer.length_was_read))
        by_schedule = self.schedule_read_length or trainer.schedule_read_length
        tokens, own_tokens = self.tokens.totals()
        if self.average:
            checkpoint[EMA_KEY] = self.average.weights()
        return StageEntry(
            format=FORMAT,
            stage=stage.name,
            config=stage.settings.plain(),
            counted_config=stage.fingerprinted_settings.plain() if stage.fingerprinted_settings else None,
            conditions=context.conditions(),
            hash_seed=context.folder.record().hash_seed,
            gradient_sum=context.gradient_sum,
            start=start.stage_start,
            start_place=dataclasses.asdict(start.stage_start_position),
            place=dataclasses.asdict(loop.data.position_to_save(loop.position)),
            length_was_read=by_users_code or by_schedule,
            only_schedule_read_length=by_schedule and not by_users_code,
            ended_by_callback=trainer.should_stop,
            limits=trainer.limits(),
            selection=self.selection.dump(),
            skipped=dict(self.skipped),
            rollbacks=[rollback.model_dump() for rollback in start.rollbacks],
            losses=self.loss_watch.dump(),
            division=division.model_dump() if division else None,
            whole_batch_loss=context.train_module.loss_gets_whole_batch,
            depends_on_validation=self.dependence.on_validation,
            model_prefix=context.train_module.model_prefix,
            pretrained=pretrained_parts(context.train_module.model),
            exports_ema=self.average is not None and self.average.is_used,
            left_out=self.left_out.dump(checkpoint["state_dict"]),
            start_attributes=self.set_by_start_hooks,
            unsaved_attributes=[*self.attributes.unsaved, *own.iterators, *new_hooks],
            callbacks=self.callback_digests,
            optimizers=optimizers,
            parameter_names=[optimizer_state.parameter_names(trainer, one) for one in trainer.optimizers],
            gradients={name: weight.grad for name, weight in accumulating if weight.grad is not None},
            warmup_start=self.warmup.start,
            data=data_identity(stage.fingerprinted),
            batch_size=loop.data.unramped_layout.batch_size,
            evidence=loop.data.signature(),
            table=dataclasses.asdict(providers.table) if providers.table else None,
            blocks=providers.blocks.text() if providers.blocks else None,
            has_datamodule=providers.datamodule is not None,
            has_batch_hooks=has_batch_hooks(module, providers.datamodule),
            tokens=tokens,
            own_tokens=own_tokens,
            held=self.ramps.held(),
            processes=context.process_group.gather_on_first(own),
        )

    def _encode(self, key: str, value: Any) -> Any:
        """Encode one entry of the checkpoint so that it loads without running code."""
        if key.endswith("hparams_type"):
            return value.__name__  # for a name, Lightning makes a dict with attribute access
        if key not in _HYPERPARAMETERS:
            return encode(value, f"checkpoint[{key!r}]")
        encoded, objects = encode_hyperparameters(value)
        if unnamed := [name for name in objects if name not in self.unsaved_hyperparameters]:
            self.unsaved_hyperparameters.update(unnamed)
            log.info("Hyperparameters that are objects stay out of checkpoints: %s.", some_of(unnamed))
        return encoded


def gradient_hooks(module: nn.Module) -> dict[str, int]:
    """For each parameter, the number of its hooks from `register_hook`, under the name that messages give those."""
    return {
        f"{name}'s gradient hook": len(parameter._backward_hooks or ())  # noqa: SLF001
        for name, parameter in module.named_parameters()
    }


def holds_weights(value: Any) -> bool:
    """Whether a saved attribute holds a module or a tensor."""
    return holds_module(value) or any(map(torch.is_tensor, tree_leaves(value)))


def _attribute_tracker(context: AttemptContext) -> AttributeTracker:
    trainer = context.trainer

    def is_in_trainer(value: Any) -> bool:
        if not isinstance(value, WITH_STATE_DICT):
            return False
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        own = (*trainer.optimizers, *schedulers, getattr(trainer.precision_plugin, "scaler", None))
        inner = getattr(value, "optimizer", value) if isinstance(value, torch.optim.Optimizer) else value
        return any(one is value or one is inner for one in own)

    optimizers = {f"{OPTIMIZER}{at}": one for at, one in enumerate(trainer.optimizers) if is_users(type(one))}
    return AttributeTracker.of_model(context.module, {**stateless_callbacks(trainer), **optimizers}, is_in_trainer)
