"""Saves and restores the position in the training data, and the state of what provides that data."""

import dataclasses
from functools import partial
from typing import Any

from stagewise.checkpoints.stage_entry import SavedDataChanges
from stagewise.data.loading.training_data import build_epoch
from stagewise.plan.fingerprints import data_identity
from stagewise.training.lightning.internals import has_batch_hooks, restore_datamodule
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.providers import SplitProviders
from stagewise.training.state import data_checks
from stagewise.training.state.data_changes import DataChanges
from stagewise.training.state.parts import Fields, StateContext, StatePart


class DataState(StatePart):
    """The position, the data module's state, what hooks have changed, and what tells this data from other data."""

    def __init__(self, context: StateContext, providers: SplitProviders) -> None:
        super().__init__(context)
        self.providers = providers
        self.changes: DataChanges | None = None  # only where the user has hooks that could make any

    def restore_after_setup(self) -> None:
        if self.context.start_point.keeps_data:
            restore_datamodule(self.providers.datamodule, self.context.start_point.checkpoint)

    def build_loaders(self) -> None:
        """Build the training data, and watch for what hooks do to it.

        A data module makes its loaders as it stood when they were last rebuilt.
        """
        module, datamodule, loop = self.context.module, self.providers.datamodule, self.context.loop
        if self.context.stage.settings.callbacks or datamodule or not isinstance(module, SharedModule):
            self.changes = DataChanges(module, datamodule)
            if saved := self._saved_changes():
                self.changes.restore_build(saved["at_build"] if self._has_same_build() else saved["datamodule"])
        loop.setup_data()
        loop.data.share_origins()
        loop.data.on_short_shard = partial(data_checks.refuse_short_shard, self.context)
        loop.data.on_astray = partial(data_checks.refuse_stream_gone_astray, self.context)
        if self.changes:
            loop.data.watch(self.changes)

    def restore_after_optimizers(self) -> None:
        start_point, loop = self.context.start_point, self.context.loop
        if start_point.keeps_data:
            loop.move_to(data_checks.position_to_go_on_from(self.context))
        data_checks.refuse_unrepeatable_data(self.context)

    def restore_after_start(self) -> None:
        if self.changes and (saved := self._saved_changes()):
            self.changes.restore(saved["datamodule"], saved["parts"] if self._has_same_build() else {})

    def _saved_changes(self) -> SavedDataChanges | None:
        return self.context.saved_for_process.data if self.context.start_point.keeps_data else None

    def _has_same_build(self) -> bool:
        """Whether the data is not yet due to be rebuilt."""
        start_point = self.context.start_point
        signature = start_point.saved.evidence
        assert signature is not None  # the release that saves changes saves this too
        return signature["generation"] == build_epoch(start_point.settings, start_point.position.epoch)

    def save_for_process(self) -> Fields:
        return {"data": self.changes.dump() if self.changes else None}

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        loop, providers = self.context.loop, self.providers
        data_checks.compare_streams_so_far(loop.data, loop.position, self.context.process_group)
        return {
            "place": dataclasses.asdict(loop.data.position_to_save(loop.position)),
            "data": data_identity(self.context.stage.counted),
            "evidence": loop.data.signature(),
            "batch_size": loop.data.layout.batch_size,
            "table": dataclasses.asdict(providers.table) if providers.table else None,
            "blocks": providers.blocks.text() if providers.blocks else None,
            "has_datamodule": providers.datamodule is not None,
            "has_batch_hooks": has_batch_hooks(self.context.module, providers.datamodule),
        }
