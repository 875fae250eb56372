"""Builds the training data, and restores what the data module and hooks have changed in it."""

from functools import partial

from stagewise.checkpoints.stage_entry import SavedDataChanges
from stagewise.data.loading.training_data import build_epoch
from stagewise.training.lightning.internals import restore_datamodule
from stagewise.training.providers import SplitProviders
from stagewise.training.state import data_checks
from stagewise.training.state.context import StateContext
from stagewise.training.state.data_changes import DataChanges


class DataState:
    """Nothing is restored unless the stage continues in the data of its checkpoint."""

    def __init__(self, context: StateContext, providers: SplitProviders) -> None:
        self.context = context
        self.providers = providers
        self.changes: DataChanges | None = None  # only where the user has hooks that could make any

    def restore_datamodule(self) -> None:
        if self.context.start_point.keeps_data:
            restore_datamodule(self.providers.datamodule, self.context.start_point.checkpoint)

    def build_loaders(self) -> None:
        """Build the training data, and watch for what hooks do to it.

        A data module makes its loaders as it stood when they were last rebuilt.
        """
        module, datamodule, loop = self.context.module, self.providers.datamodule, self.context.loop
        if self.context.stage.settings.callbacks or datamodule or self.context.train_module.has_user_hooks:
            self.changes = DataChanges(module, datamodule)
            if saved := self._saved_changes():
                self.changes.restore_build(saved["at_build"] if self._has_same_build() else saved["datamodule"])
        loop.setup_data()
        loop.data.share_origins()
        loop.data.on_short_shard = partial(data_checks.refuse_short_shard, self.context)
        loop.data.on_astray = partial(data_checks.refuse_stream_gone_astray, self.context)
        if self.changes:
            loop.data.watch(self.changes)

    def restore_changes(self) -> None:
        if self.changes and (saved := self._saved_changes()):
            self.changes.restore(saved["datamodule"], saved["parts"] if self._has_same_build() else {})

    def _saved_changes(self) -> SavedDataChanges | None:
        return self.context.saved_for_process.data if self.context.start_point.keeps_data else None

    def _has_same_build(self) -> bool:
        """Whether the data is not yet due to be rebuilt."""
        start_point = self.context.start_point
        signature = start_point.saved.evidence
        assert signature is not None
        return signature["generation"] == build_epoch(start_point.settings, start_point.position.epoch)
