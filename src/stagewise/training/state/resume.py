"""Resumes a stage from its own checkpoint: restores everything, so that training continues as if uninterrupted.

The runner calls the methods from the top down, on every process. start_point.py has chosen the checkpoint, and
checks/resume_check.py then compares the first steps with those of the interrupted attempt.
"""

from stagewise.checkpoints.stage_entry import EMA_KEY, SavedAttributes
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.shared_steps import has_same_length
from stagewise.provenance.made_from import Division
from stagewise.store.migrations import format_1
from stagewise.training.lightning.internals import call_on_load_checkpoint, restore_precision_plugin
from stagewise.training.model import adapters
from stagewise.training.model.initialization import reinitialize_lost_weights
from stagewise.training.optim import optimizer_state
from stagewise.training.optim.schedules import take_own_lengths
from stagewise.training.state import data_checks
from stagewise.training.state.training_state import TrainingState, holds_weights
from stagewise.user_state.plain_values import holds_module
from stagewise.user_state.tracker import added_submodules
from stagewise.weights.loading.key_forms import prune_like
from stagewise.weights.loading.matching import load_state, mismatched_keys


class Resume:
    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.context = state.context
        self.start = state.context.start_point
        saved = self.start.saved
        state.warmup.start = saved.warmup_start
        state.tokens.at_start = saved.tokens
        state.skipped = dict(saved.skipped)
        state.tokens.of_stage = saved.own_tokens
        state.schedule_read_length = saved.length_was_read
        state.length_was_read = saved.length_was_read and not saved.only_schedule_read_length
        state.dependence.on_validation = saved.depends_on_validation

    def after_setup(self) -> None:
        """Lightning has called `setup`. Neither the loaders nor the optimizers exist yet."""
        state, context, checkpoint = self.state, self.context, self.start.checkpoint
        adapters.add_adapter(context.module, context.stage, checkpoint["state_dict"])
        state.note_model_as_built()
        self._load_weights()
        state.data.restore_datamodule()
        state.restore_callbacks(state.callbacks_with_same_settings())

    def _load_weights(self) -> None:
        context, module = self.context, self.context.module
        checkpoint, saved = self.start.checkpoint, self.start.saved
        lost = format_1.lost_weights(dict(module.named_parameters()), checkpoint)
        reinitialize_lost_weights(context.folder.store, context.stage, context.train_module.model, lost)
        call_on_load_checkpoint(context.trainer, checkpoint)
        self.state.prepare_saved_weights()
        found, added_later = load_state(module, checkpoint["state_dict"]), added_submodules(*saved.all_attributes)
        if keys := mismatched_keys(found, strict=module.strict_loading, added_later=added_later):
            raise StagewiseError(
                f"The model's code has changed since this stage's checkpoint was saved: {some_of(keys)}. "
                "Undo that change, or set a new `version` to train again."
            )

    def after_optimizers(self) -> None:
        """The loaders and the optimizers are built."""
        state, context, checkpoint, saved = self.state, self.context, self.start.checkpoint, self.start.saved
        if self.start.keeps_data:
            context.loop.move_to(data_checks.position_to_resume_at(context))
        data_checks.refuse_unrepeatable_data(context)
        state.note_optimizers_as_built()
        if state.swa_has_begun:  # the saved scheduler is that callback's
            checkpoint["lr_schedulers"] = []
        if not has_same_length(saved.config, context.stage.settings):  # the checkpoint is from another stage
            take_own_lengths(context.trainer.lr_scheduler_configs, checkpoint["lr_schedulers"])
        optimizer_state.refuse_replaced(saved.optimizers)
        optimizer_state.resume(context.trainer, checkpoint, saved.parameter_names)
        restore_precision_plugin(context.trainer, checkpoint)
        if division := saved.division and Division(**saved.division):  # the user may have kept it over a change
            state.dependence.depend_on_division(division.reason, on_processes=division.processes is not None)

    def after_start_hooks(self) -> None:
        """`on_train_start` and its like have run a second time, and may have reset anything: also the weights."""
        state, context, checkpoint = self.state, self.context, self.start.checkpoint
        state.restore_attributes(self._made_by_start_hooks())
        state.note_start_hooks()
        if not context.initializes_weights:
            prune_like(context.module, checkpoint["state_dict"])
        state.reload_weights()
        state.data.restore_changes()
        if state.swa:
            state.swa.resume()
        state.restore_attributes(context.saved_for_process.attributes)
        state.restore_logged_values()
        state.restore_gradients()
        context.trainer.should_stop = self.start.saved.ended_by_callback
        if state.average:
            state.average.start(checkpoint.get(EMA_KEY, {}))

    def _made_by_start_hooks(self) -> SavedAttributes:
        """The tensors and modules that those hooks made in the first attempt, such as a copy of the initial weights."""
        # A tensor may rightly differ on another device, or if the batch is divided differently.
        is_alike = self.context.changed_conditions().keys().isdisjoint({"device", "processes", "micro_batch_size"})
        keeps_first_value = holds_weights if is_alike else holds_module
        return {
            path: {name: entry for name, entry in entries.items() if keeps_first_value(entry["value"])}
            for path, entries in self.start.saved.start_attributes.items()
        }
