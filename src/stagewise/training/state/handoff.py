"""Starts a stage: takes over what `handoff` asks for from the stage before, then applies `average`, `init` and `zero`.

With `handoff: full`, each part of the state continues unless this stage changes the section that builds it. The first
stage of a run takes the same path, with nothing to take over. The runner calls the methods from the top down, on every
process.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn

from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY, MERGED_KEY, SavedAttributes, has_unmerged_adapter
from stagewise.checkpoints.state_dicts import result_weights, submodule_state
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.fingerprints import optimizer_specs
from stagewise.plan.stages import scheduler_key
from stagewise.training.lightning.internals import call_on_load_checkpoint, callback_path, restore_precision_plugin
from stagewise.training.model import adapters
from stagewise.training.model.initialization import initialize_weights
from stagewise.training.optim import external_checkpoints, optimizer_state
from stagewise.training.state import data_checks
from stagewise.training.state.training_state import TrainingState, gradient_hooks, holds_weights
from stagewise.user_state.owners import CALLBACK, OPTIMIZER
from stagewise.user_state.tracker import added_submodules, is_mode, is_requires_grad
from stagewise.weights.loading.adapter_layers import has_adapter, has_adapter_layers, plain_keys
from stagewise.weights.loading.key_forms import prune_like
from stagewise.weights.loading.matching import load_state, untied_pair
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)

_OF_LOSS = ("loss", "losses", "objective")


class _BeforeStartHooks(Callback):
    """As the first callback, this runs once the model is on its device, and before any of the user's start hooks."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        trainer.callbacks = trainer.callbacks[1:]  # a new list, as Lightning is iterating over the old one
        self.function()


class Handoff:
    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.context = state.context
        self.start = start = state.context.start_point
        self.is_full = start.kind == "full"
        self.takes_weights = start.kind in ("full", "weights")
        self.continued_callbacks: list[str] = []
        self.has_same_keys = False  # whether the model has exactly its parent's state dict keys
        self.initialized: set[str] = set()  # the model's keys that `init` or `zero` has set
        self.frozen_as_built: list[nn.Parameter] = []
        if self.is_full and not start.changes("warmup_steps"):
            state.warmup.start = start.saved.warmup_start
        if self.takes_weights:
            state.tokens.at_start = start.saved.tokens or 0

    def after_setup(self) -> None:
        """Lightning has called `setup`. Neither the loaders nor the optimizers exist yet."""
        state, context, start = self.state, self.context, self.start
        if start.entry and not start.changes_adapter:  # a new adapter is added after the weights are loaded
            adapters.add_adapter(context.module, context.stage, start.checkpoint["state_dict"])
        state.note_model_as_built()
        if self.is_full:
            call_on_load_checkpoint(context.trainer, start.checkpoint)
        inherited = self._inherit_weights() if self.takes_weights else []
        state.data.restore_datamodule()
        if self.is_full:
            restarted = self._callbacks_that_span_the_stage()
            self.continued_callbacks = [key for key in state.callbacks_with_same_settings() if key not in restarted]
        state.restore_callbacks(self.continued_callbacks if self.is_full else None)
        folder, model = context.folder, context.train_module.model
        report = initialize_weights(folder.store, context.stage, model, inherited, foreign=start.kind == "foreign")
        if report:
            self.initialized = {*report.zeroed, *(key for load in report.loads for key in load["loaded"])}
        if report and context.process_group.rank == 0:
            report.save(folder.load_reports)
        if self.is_full and (made := self._made_by_start_hooks()):
            context.trainer.callbacks.insert(0, _BeforeStartHooks(lambda: state.restore_attributes(made)))

    def _made_by_start_hooks(self) -> SavedAttributes:
        """The tensors and modules that the parent's start hooks made, in the objects whose settings are unchanged.

        The hooks find them there, as in a second call of `fit`. One that makes them only once so keeps the first.
        """
        start = self.start
        if self.context.initializes_weights or start.changes_adapter or not self.has_same_keys:
            return {}
        continued = tuple(map(callback_path, self.continued_callbacks))
        is_same_module = not start.changes("model", *_OF_LOSS, "batch_transforms")
        return {
            path: kept
            for path, entries in start.saved.start_attributes.items()
            if (path.startswith(continued) if path.startswith(CALLBACK) else is_same_module)
            if (kept := {name: one for name, one in entries.items() if holds_weights(one["value"])})
        }

    def _inherit_weights(self) -> list[str]:
        """Load the weights of the model and the loss. Return the model's keys that were loaded."""
        self.state.prepare_saved_weights()
        train_module, checkpoint, saved = self.context.train_module, self.start.checkpoint, self.start.saved
        model = train_module.model
        # A new adapter must fit the weights that the parent exports, which may be its moving average.
        takes_average = saved.exports_ema and self.context.stage.settings.adapter and self.start.changes_adapter
        state_dict = result_weights(checkpoint) if takes_average else checkpoint["state_dict"]
        weights = _weights_to_inherit(model, submodule_state(state_dict, saved.model_prefix), checkpoint)
        found = load_state(model, weights)
        if found.other_shape or (weights and not found.loaded):
            difference = some_of(found.other_shape) or "no weight has kept its name"
            raise StagewiseError(
                f"The model differs from that of the stage before: {difference}. handoff: full and handoff: weights "
                "need equal shapes. Write handoff: none, and take what still fits with "
                "init: [{from: stage:<name>, ignore: [<patterns>]}]."
            )
        if pair := untied_pair(weights, model.state_dict(keep_vars=True)):
            raise StagewiseError(
                f"The stage before has different values for {pair[0]} and {pair[1]}, which this model ties. To keep "
                f"the first, write handoff: none and init: [{{from: stage:<name>, ignore: [{pair[1]}]}}]."
            )
        if found.missing:
            log.info("New in this stage, and so not loaded: %s", ", ".join(found.missing))
        added_later = added_submodules(*saved.all_attributes)
        if gone := [key for key in found.unexpected if not (saved.model_prefix + key).startswith(added_later)]:
            log.warning("No longer in the model, and so not loaded: %s", ", ".join(gone))
        self.has_same_keys = not (found.missing or gone)
        if isinstance(train_module.loss, nn.Module) and not self.start.changes(*_OF_LOSS):
            train_module.loss.load_state_dict(submodule_state(checkpoint["state_dict"], "loss."))
        return found.loaded

    def _callbacks_that_span_the_stage(self) -> set[str]:
        """Return the state keys of the callbacks that depend on the stage's length, and so restart in each stage."""
        stage = self.context.stage
        return {
            callback.state_key
            for callback, spec in zip(self.state.callbacks, stage.fingerprinted.callbacks, strict=True)
            if isinstance(callback, StochasticWeightAveraging)
            or (stage.reads_length("callbacks") and self.start.length in optimizer_state.numbers_in(spec))
        }

    def after_optimizers(self) -> None:
        """The loaders and the optimizers are built."""
        context, start = self.context, self.start
        if start.keeps_data:
            context.loop.move_to(data_checks.position_after_handoff(context))
        data_checks.refuse_unrepeatable_data(context)
        self.state.note_optimizers_as_built()
        if start.kind == "foreign":
            source = open_input(context.folder.store, context.stage, str(context.stage.settings.continues))
            external_checkpoints.take_over(context.trainer, source)
        elif self.is_full and start.step > 0:
            self._hand_over_optimizers()

    def _hand_over_optimizers(self) -> None:
        trainer, start = self.context.trainer, self.start
        if start.changes_adapter:  # the new adapter's parameters have the same names as the old one's
            for saved in start.checkpoint["optimizer_states"]:
                saved["state"] = {}
        optimizer_state.hand_over(
            trainer,
            start.checkpoint,
            start.saved.parameter_names,
            start.saved.optimizers,
            self.state.optimizers_as_built,
            other_model=start.changes("model"),
            restarted=self._schedulers_given_the_length(),
        )
        restore_precision_plugin(trainer, start.checkpoint)
        if start.changes("model", "trainable", "frozen", "adapter"):
            self.frozen_as_built = [weight for weight in self.context.module.parameters() if not weight.requires_grad]

    def _schedulers_given_the_length(self) -> list[int]:
        """The indices of the schedulers that get `${steps}` or `${epochs}`, and so start again in each stage."""
        stage = self.context.stage
        if names := [name for name, scope in optimizer_specs(stage.settings).items() if scope["scheduler"]]:
            return [number for number, name in enumerate(names) if stage.reads_length(scheduler_key(name))]
        if not stage.reads_length("model"):
            return []
        schedulers = [config.scheduler for config in self.context.trainer.lr_scheduler_configs]
        numbers = [at for at, one in enumerate(schedulers) if self.start.length in optimizer_state.numbers_in(one)]
        for number, scheduler in enumerate(schedulers):
            if number not in numbers and self._may_depend_on_length(number, scheduler):
                raise StagewiseError(
                    f"{stage.where('model')} gets the stage's length, and its {type(scheduler).__name__} does "
                    "not show whether it depends on that. To start the schedule again in each stage, take its length "
                    "from trainer.estimated_stepping_batches. To continue it, write the length as a number."
                )
        return numbers

    def _may_depend_on_length(self, number: int, scheduler: Any) -> bool:
        """Whether a scheduler looks like its parent's, although it may have been built for this stage's length."""
        saved = self.start.saved
        before, now = (
            [optimizer["schedulers"].get(number) for optimizer in built]
            for built in (saved.optimizers, self.state.optimizers_as_built)
        )
        if before != now:  # so it starts again anyway
            return False
        had_same_length = not saved.limits or saved.limits["own_steps"] == self.context.trainer.limits()["own_steps"]
        return had_same_length or optimizer_state.has_hidden_settings(scheduler)

    def after_start_hooks(self) -> None:
        """`on_train_start` and its like have run, and may have reset anything. A single stage would run them once."""
        state, context, start = self.state, self.context, self.start
        state.note_start_hooks()
        if self.is_full and not context.initializes_weights:
            prune_like(context.module, start.checkpoint["state_dict"])
            if not (start.changes_adapter or start.changes("model", *_OF_LOSS)):
                state.reload_weights()
        state.data.restore_changes()
        if state.swa:
            state.swa.resume()
        if self.is_full:
            self._inherit_attributes()
            self._refuse_lost_gradient_hooks()
            optimizer_state.forget(context.trainer, [one for one in self.frozen_as_built if not one.requires_grad])
            state.restore_logged_values(other_model=start.changes("model"))
            if not start.changes_adapter:
                state.restore_gradients()
            context.trainer.should_stop = False
        if state.average:
            continues = self.is_full and not (context.stage.settings.average or start.changes_adapter)
            averages = start.checkpoint.get(EMA_KEY, {}) if continues else {}
            state.average.start({key: value for key, value in averages.items() if key not in self.initialized})

    def _refuse_lost_gradient_hooks(self) -> None:
        """The parent's probe cannot show that these are missing, as it has no backward pass."""
        hooks = gradient_hooks(self.context.module)
        if lost := [name for name in self.start.saved.unsaved_attributes if hooks.get(name) == 0]:
            raise StagewiseError(
                f"The stage before registered {some_of(lost, 4)} during training, and no checkpoint can hold a hook. "
                "Register it in on_train_start, and let it decide by the epoch or step; or write handoff: weights."
            )

    def _inherit_attributes(self) -> None:
        """Restore all saved attributes, except for those that this stage's settings override."""
        start = self.start
        set_by_config = [is_requires_grad] if start.changes("trainable", "frozen", "adapter") else []
        set_by_config += [is_mode] if start.changes("modes", "objective") else []
        has_other_parts = start.changes("model", "adapter", *_OF_LOSS, "batch_transforms")
        has_other_optimizers = has_other_parts or start.changes("optimizer", "optimizers", "trainable", "frozen")
        continued = tuple(map(callback_path, self.continued_callbacks))
        attributes = {
            path: {name: entry for name, entry in entries.items() if not any(kind(name) for kind in set_by_config)}
            for path, entries in self.context.saved_for_process.attributes.items()
            if not path.startswith(CALLBACK) or path.startswith(continued)
            if not (has_other_optimizers and path.startswith(OPTIMIZER))
        }
        self.state.restore_attributes(attributes, other_model=has_other_parts)


def _weights_to_inherit(model: nn.Module, weights: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> Any:
    """Return the parent's weights under this model's keys. An adapter that is not continued is merged."""
    merged = checkpoint.get(MERGED_KEY)
    is_unmerged = has_unmerged_adapter(checkpoint) or (merged is None and has_adapter_layers(weights))
    if not (has_adapter(model) or merged or is_unmerged):
        return weights
    keys = plain_keys(model)
    adapter_keys = model.state_dict().keys() - keys.values()
    if not adapter_keys.isdisjoint(weights):
        return weights
    if is_unmerged and checkpoint[ENTRY_KEY].get("adapters"):
        raise StagewiseError(
            "The stage before has an adapter that cannot be merged into the model's weights, so this stage would lose "
            "that training. Keep the same adapter; or, to do without it, name an earlier `parent`."
        )
    if is_unmerged:
        raise StagewiseError(
            "The checkpoint has an adapter that this model lacks, and no merged weights: it is not the final "
            "checkpoint of a stage. Keep that adapter for a stage of no steps, and continue from that stage."
        )
    return {keys.get(key, key): value for key, value in (merged or weights).items()}
