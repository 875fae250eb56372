"""Saves and restores how far the stage has come: its length, its validations, and what it has logged."""

import dataclasses
from typing import Any

from stagewise.training.control.selection import Selection
from stagewise.training.lightning.internals import restore_callback_metrics
from stagewise.training.state.parts import Fields, StateContext, StatePart


class ProgressState(StatePart):
    """Where the stage began, whether it has ended, and how it was set up."""

    def __init__(self, context: StateContext, selection: Selection) -> None:
        """`selection` was built from the start point, as the stage's length depends on it."""
        super().__init__(context)
        self.selection = selection
        start_point = context.start_point
        # With a selection, the last step is validated and may be chosen, so the length matters from the start.
        self.length_matters = context.stage.settings.selects or (
            start_point.is_resume and start_point.saved.length_was_read
        )

    def restore_after_start(self) -> None:
        start_point = self.context.start_point
        if start_point.continues:
            self.context.trainer.should_stop = start_point.is_resume and start_point.saved.ended_by_callback

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        context = self.context
        counted = context.stage.counted_settings
        length_was_read = self.length_matters or context.trainer.length_was_read
        return {
            "stage": context.stage.name,
            "config": context.stage.settings.plain(),
            "counted_config": counted.plain() if counted else None,
            "conditions": context.conditions(),
            "hash_seed": context.folder.record().hash_seed,
            "gradient_sum": context.gradient_sum,
            "start": context.start_point.stage_start,
            "start_place": dataclasses.asdict(context.start_point.stage_start_position),
            "limits": context.trainer.limits(),
            "length_was_read": any(context.process_group.gather(length_was_read)),
            "ended_by_callback": context.trainer.should_stop,
            "selection": self.selection.dump(),
        }


class LoggedValueState(StatePart):
    """What the module has logged with `self.log`, and has not yet gone into a row."""

    def restore_after_start(self) -> None:
        context, start_point = self.context, self.context.start_point
        if not start_point.continues:
            return
        saved = context.saved_for_process
        if context.loop.position.step:  # in the middle of an epoch
            is_new_rank = context.process_group.rank >= len(start_point.saved.processes)
            if start_point.saved.has_bits_of_one_process():  # each rank has saved the sums of all
                is_new_rank = context.process_group.rank > 0 and not context.loop.logged.joins_processes
            is_other_model = start_point.changes("model")
            sums = {} if is_new_rank else saved.epoch_sums
            context.loop.logged.restore(sums, {} if is_other_model else saved.logged, context.trainer)
            if is_other_model:  # so that what a hook derives from the model's arguments is current
                context.loop.repeat_epoch_start_hooks()
        restore_callback_metrics(context.trainer, saved.metrics)

    def save_for_process(self) -> Fields:
        logged = self.context.loop.logged
        return {
            "epoch_sums": logged.sums(),
            "logged": logged.entries(),
            "metrics": {name: value.detach().cpu() for name, value in self.context.trainer.callback_metrics.items()},
        }
