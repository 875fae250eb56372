"""Builds the training data, and restores what the data module and hooks have changed in it.

A worker has its own copy of the dataset, and a resumed stage builds a new one. So such changes are detected before each
load and saved in checkpoints. Changes that a dataset makes to itself while loading, such as a cache, are ignored.
"""

import zlib
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule

from stagewise.checkpoints.stage_entry import SavedAttributes, SavedDataChanges
from stagewise.data.data_sources import DataSource, member_datasets
from stagewise.data.loading.training_data import build_epoch
from stagewise.training.lightning.internals import restore_datamodule
from stagewise.training.providers import SplitProviders
from stagewise.training.state import data_checks
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.user_state.owners import attributes_of
from stagewise.user_state.tracker import AttributeTracker

_SHORT = 32
_SAMPLED_ELEMENTS = 1024


class DataChanges:
    """Watches the data module, and the datasets, samplers and collate functions of the training split."""

    def __init__(self, module: LightningModule, datamodule: LightningDataModule | None) -> None:
        self.module = module
        # Tracked separately, because the datasets may be rebuilt, and evaluation needs this state too.
        self.datamodule = AttributeTracker.of_data({"": datamodule}, module)
        self.parts = AttributeTracker.of_data({}, module)
        self.digests: dict[tuple[str, str], Any] = {}
        self.changed_by_loading: set[tuple[str, str]] = set()
        self.at_build: SavedAttributes = {}  # the data module's changes when the training split was last built

    def restore_build(self, changes: SavedAttributes) -> None:
        """Put the data module into the state in which it is to build its loaders."""
        self.at_build = changes
        self.datamodule.restore(changes, self.module.device)

    def restore(self, in_datamodule: SavedAttributes, in_parts: SavedAttributes) -> None:
        self.datamodule.restore(in_datamodule, self.module.device)
        self.parts.restore(in_parts, self.module.device)

    def note_build(self) -> None:
        """Record the data module's state just before the training split is rebuilt."""
        self.at_build = self.datamodule.changes(except_for=self._in_parts())

    def follow(self, source: DataSource) -> None:
        """Watch the objects of the training split that has just been built."""
        roots = {}
        for number, part in enumerate(source.parts):
            roots[f"sampler {number}"] = getattr(part.order, "sampler", None)
            roots[f"collate {number}"] = part.collate
            for position, member in enumerate(member_datasets(part.dataset)):
                roots[f"dataset {number} {position}"] = member
        self.parts = AttributeTracker.of_data(roots, self.module)
        self.changed_by_loading = set()
        self.digests = self._quick_digests()

    def _quick_digests(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): _quick_digest(value)
            for path, owner in self.parts.others.items()
            for name, value in attributes_of(owner).items()
        }

    def _changed(self) -> set[tuple[str, str]]:
        before, self.digests = self.digests, self._quick_digests()
        return {key for key, digest in self.digests.items() if before.get(key) != digest}

    def changed_by_hooks(self) -> bool:
        """Whether anything has changed since the last load."""
        return bool(self._changed())

    def note_load(self) -> None:
        """Record what the dataset has changed in itself during a load, so that it is not saved."""
        self.changed_by_loading |= self._changed()

    def _in_parts(self) -> set[tuple[str, str]]:
        """Return the attributes that are reachable from the data module, but belong to the training split."""
        shared = {id(owner) for owner in self.parts.others.values()}
        owners = self.datamodule.others.items()
        return {(path, name) for path, owner in owners if id(owner) in shared for name in attributes_of(owner)}

    def dump(self) -> SavedDataChanges:
        return {
            "datamodule": self.datamodule.changes(except_for=self._in_parts()),
            "at_build": self.at_build,
            "parts": self.parts.changes(except_for=self.changed_by_loading),
        }


def _quick_digest(value: Any) -> Any:
    """Return a digest that catches most changes of a value, and is cheap enough for every micro-batch."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value.hex()  # so that NaN equals itself
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version  # noqa: SLF001
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return id(value), zlib.crc32(value.flat[:: value.size // _SAMPLED_ELEMENTS + 1].tobytes())
    if not isinstance(value, list | tuple | dict | set):
        return id(value)
    if len(value) > _SHORT:
        return id(value), len(value)
    items = value.values() if isinstance(value, dict) else value
    return id(value), len(value), [item if isinstance(item, int | float | str) else id(item) for item in items]


class DataState:
    """Builds the training data, and restores its state if the stage has the same data as its checkpoint."""

    def __init__(self, context: AttemptContext, providers: SplitProviders) -> None:
        self.context = context
        self.providers = providers
        self.changes: DataChanges | None = None  # None if the user has no hooks that could change the data

    def restore_datamodule(self) -> None:
        if self.context.start_point.keeps_data:
            restore_datamodule(self.providers.datamodule, self.context.start_point.checkpoint)

    def build_loaders(self) -> None:
        """Build the training data, and watch for what hooks do to it.

        A data module is first put back into the state in which it last built its loaders.
        """
        module, datamodule, loop = self.context.module, self.providers.datamodule, self.context.loop
        if self.context.stage.settings.callbacks or datamodule or self.context.train_module.has_user_hooks:
            self.changes = DataChanges(module, datamodule)
            if saved := self._saved_changes():
                self.changes.restore_build(saved["at_build"] if self._has_same_build() else saved["datamodule"])
        loop.setup_data()
        loop.data.share_origins()
        loop.data.on_short_shard = partial(data_checks.refuse_short_shard, self.context)
        loop.data.on_diverged = partial(data_checks.refuse_diverged_stream, self.context)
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
