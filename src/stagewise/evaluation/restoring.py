"""Restores a trained stage, in the same way for validation, test, predictions, ONNX and `stagewise.load`.

It repeats training's setup, loads the model's state from the checkpoint, and then checks the model against the output
that training recorded.
"""

import dis
import inspect
import logging
import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import Logger
from safetensors import SafetensorError
from safetensors.torch import load_file

from stagewise.checkpoints import checksums
from stagewise.checkpoints.codec import decode
from stagewise.checkpoints.stage_entry import ENTRY_KEY, StageEntry
from stagewise.checkpoints.state_dicts import result_weights
from stagewise.checkpoints.storage import load_checkpoint, load_entry
from stagewise.config.instantiate import locate
from stagewise.config.schema.value_types import Split
from stagewise.config.tree import TARGET
from stagewise.data.seeds import derive_seed, generators_restored, reseed
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.tables import TABLE, TableLayout
from stagewise.errors import StagewiseError, some_of
from stagewise.nested import tree_leaves
from stagewise.patches import of_lightning
from stagewise.plan.stages import Stage
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.runtime import hash_seeds
from stagewise.store.folders import PROBE, Store
from stagewise.store.job_context import JobContext
from stagewise.store.migrations import format_1
from stagewise.store.outputs import verified_output
from stagewise.tensor_files.reading import LazyTensor
from stagewise.tensor_files.stored_tensors import UnreadableCheckpoint
from stagewise.training.checks import probe
from stagewise.training.checks.mentions import Mentions
from stagewise.training.lightning import outside_loops
from stagewise.training.lightning.internals import (
    call_on_load_checkpoint,
    overridden_anywhere,
    restore_callbacks,
    restore_datamodule,
    stateless_callbacks,
)
from stagewise.training.lightning.pytorch_lightning_classes import adopted_class
from stagewise.training.lightning.stage_trainer import TrainerHooks, build_callbacks, build_trainer
from stagewise.training.model.adapters import add_adapter
from stagewise.training.model.building import build_module
from stagewise.training.model.initialization import reinitialize_lost_weights
from stagewise.training.model.large_models import blocks_to_shard
from stagewise.training.model.memory import building_memory, release_freed_memory
from stagewise.training.model.saved_attributes import restore_attributes
from stagewise.training.model.train_module import user_model
from stagewise.training.model.whole_batch_module import WholeBatchModule
from stagewise.training.parallel.fsdp.shard_guard import guard_evaluation
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.strategies import build_strategy
from stagewise.training.process_state import is_training
from stagewise.training.providers import SplitProviders
from stagewise.training.state import omitted_weights
from stagewise.user_state.tracker import AttributeTracker, added_submodules
from stagewise.weights.formats import extra_state
from stagewise.weights.formats.detection import open_checkpoint
from stagewise.weights.formats.weight_entries import is_unmerged
from stagewise.weights.loading.key_forms import in_form_of, prune_like
from stagewise.weights.loading.loader import load_weights
from stagewise.weights.loading.matching import load_state, mismatched_keys

log = logging.getLogger(__name__)

# The averaging callbacks are not needed, as the checkpoint's state dict already holds the averages.
_FOR_TRAINING_ONLY = (Checkpoint, StochasticWeightAveraging, WeightAveraging)


def weights_precision(precision: str) -> str:
    """The precision without autocast."""
    return precision if precision.endswith("true") else "32-true"


class StageFiles:
    """A finished stage's files. A copied folder may have only the config, the weights and the probe."""

    def __init__(self, store: Store, folder: Path, checkpoint: Path | None, weights: Path | None) -> None:
        self.store = store  # which holds the sources of its `init`
        self.folder = folder
        self.checkpoint = checkpoint
        self.weights = weights
        self.blocks = Blocks.load(folder / "blocks.json") if (folder / "blocks.json").exists() else None
        self.entry = load_entry(checkpoint) if checkpoint else None

    @classmethod
    def of(cls, job: JobContext) -> "StageFiles":
        refuse_changed_files(job.stage)
        return cls(job.store, job.folder.path, checksums.verified_result(job.folder), verified_output(job.folder.model))

    @property
    def table(self) -> TableLayout | None:
        return TableLayout(**self.entry.table) if self.entry and self.entry.table else None

    @property
    def has_batch_hooks(self) -> bool | None:
        """Whether the stage has batch hooks, or None if that is not recorded."""
        return self.entry.has_batch_hooks if self.entry else None

    def probe(self) -> probe.Probe | None:
        return probe.Probe.load(self.folder / PROBE)


class RestoredStage:
    """A stage's module and trainer, built as for training.

    Call `set_up` first. Then either call `expect_second_setup` and a method of `trainer`, or call `finish`.
    """

    def __init__(
        self,
        stage: Stage,
        files: StageFiles,
        process_group: ProcessGroup,
        precision: str,
        module_logger: Logger | None = None,
        **options: Any,
    ) -> None:
        """`options` go to the trainer."""
        self.stage = stage
        self.files = files
        self.process_group = process_group
        self.has_trained_dtype = weights_precision(precision) == weights_precision(stage.settings.trainer.precision)
        self.with_data = True
        if process_group.size > 1:
            release_freed_memory()
        self.module = build_module(stage, files.blocks)
        if isinstance(self.module, WholeBatchModule) and files.entry:
            self.module.give_loss_whole_batch(files.entry.whole_batch_loss)
        self.providers = SplitProviders(stage.settings, self.module, files.blocks, process_group, files.table)
        callbacks = [callback for callback in build_callbacks(stage) if not isinstance(callback, _FOR_TRAINING_ONLY)]
        limits = files.entry.limits if files.entry else None
        if limits:
            options.update(max_steps=limits["max_steps"], max_epochs=limits["max_epochs"])
        own_steps = limits["own_steps"] if limits else math.inf
        strategy = build_strategy(stage.settings.trainer, process_group, "ordered", has_user_hooks=True)
        self.trainer = build_trainer(
            stage.settings.trainer,
            process_group,
            TrainerHooks(self._load, lambda: own_steps, module_logger),
            precision=precision,
            callbacks=callbacks,
            logger=False,
            strategy=strategy,
            default_root_dir=files.folder,
            **options,
        )

    @property
    def model(self) -> torch.nn.Module:
        """The model as the user's code has built it."""
        return user_model(self.module)

    def set_up(self, *, with_data: bool = True) -> None:
        """Call the hooks that `fit` starts with, where user code may build layers, split data or measure it."""
        self.with_data = with_data
        if with_data and (self.may_have_datamodule or self._lacks_table_layout):
            with self.process_group.rank_zero_first():
                self.providers.build_training(self.files.entry.place["epoch"] if self.files.entry else 0)
        datamodule = self.providers.datamodule
        outside_loops.begin_fit(self.trainer, self.module, datamodule)
        if with_data:
            reseed(derive_seed(self.stage.settings.seed, "setup"))
            outside_loops.call_prepare_data(self.trainer)
            self.providers.seed_next_setup(datamodule)
            if datamodule is not None:
                datamodule.setup(stage=outside_loops.FIT)
            self.module.setup(stage=outside_loops.FIT)
        outside_loops.call_configure_model(self.trainer)

    @property
    def may_have_datamodule(self) -> bool:
        spec = self.stage.settings.split("training")
        recorded = self.files.entry.has_datamodule if self.files.entry else None
        if spec is None or recorded is not None:
            return bool(recorded)
        target = locate(spec[TARGET])
        return not isinstance(target, type) or issubclass(adopted_class(target), LightningDataModule)

    @property
    def _lacks_table_layout(self) -> bool:
        """Whether the training table must be read for its layout, because no checkpoint is there that records it."""
        return self.files.table is None and (self.stage.settings.split("training") or {}).get(TARGET) == TABLE

    def provider_of(self, split: Split) -> Any:
        return self.providers.provider_of(split, self.trainer)

    def expect_second_setup(self, provider: Any) -> LightningDataModule | None:
        """Prepare for Lightning's `setup` of validation or test. Returns the data module to give to the trainer."""
        datamodule = provider if isinstance(provider, LightningDataModule) else self.providers.datamodule
        done_already = [
            owner for owner in (self.providers.datamodule, self.module) if owner is not None and _ignores_stage(owner)
        ]
        if datamodule is not None and datamodule is not provider:  # it is there for its batch hooks only
            done_already.append(datamodule)
        if (datamodule or self.module) not in done_already:
            self.providers.seed_next_setup(datamodule)
        for owner in done_already:  # their `setup` may not be safe to call twice
            of_lightning.skip_setup(owner)
        return datamodule

    def finish(self, provider: Any = None, split: Split = "validation") -> None:
        """Load the trained state, for use outside Lightning's loops. `provider` is that of the split to be read."""
        outside_loops.begin_predicting(self.trainer)
        if split == "test" and isinstance(provider, LightningModule | LightningDataModule):
            outside_loops.attach(self.trainer, self.module, self.expect_second_setup(provider))
            if provider is not self.providers.provider:
                provider.prepare_data()
            provider.setup(stage=outside_loops.TEST)
        outside_loops.call_after_setup(self.trainer)
        self.module.eval()

    def _load(self) -> None:
        """Load the trained state. Lightning calls this after `setup`, where it would load a checkpoint."""
        if self.files.checkpoint is None:
            assert self.files.weights is not None
            if (recorded := self.files.probe()) is None or recorded.step is None:
                raise StagewiseError(
                    f"{self.files.folder} has neither checkpoint.ckpt nor {PROBE}, so nothing shows that its weights "
                    "are all that training has changed. Copy one of them there from the stage's folder."
                )
            if is_unmerged(open_checkpoint(self.files.weights)):
                add_adapter(self.module, self.stage)
            load_weights(self.model, self.files.weights, prefix="")
            self._check_answers(recorded.step)
            return
        device = self.trainer.strategy.root_device
        checkpoint = decode(load_checkpoint(self.files.checkpoint, lazily=self.stage.settings.is_sharded))
        entry = StageEntry.read(checkpoint[ENTRY_KEY])
        outside_loops.restore_counters(self.trainer, checkpoint)
        with building_memory(self.stage.settings):
            add_adapter(self.module, self.stage, checkpoint["state_dict"])
            self._load_weights(checkpoint, entry)
        prune_like(self.module, checkpoint["state_dict"])
        if self.process_group.size > 1:
            self.trainer.strategy.shard(blocks_to_shard(self.module, self.stage))  # type: ignore[attr-defined]
            guard_evaluation()
        self.module.to(device)
        self._load_datamodule(checkpoint, entry)
        restore_callbacks(self.trainer, checkpoint)
        # A model that is loaded into a stage, such as a teacher, must not set the globals of the one that trains.
        restore_attributes(
            self.module, entry, device, callbacks=stateless_callbacks(self.trainer), with_globals=not is_training()
        )
        if added := added_submodules(*entry.all_attributes):
            load_state(
                self.module, {key: one for key, one in checkpoint["state_dict"].items() if key.startswith(added)}
            )
        self._check_answers(checkpoint["global_step"])
        self._refuse_lost_attributes(entry)

    def _load_weights(self, checkpoint: dict[str, Any], entry: StageEntry) -> None:
        """Take the model's tensors from the exported file, and the rest, such as a loss's own, from the checkpoint."""
        module, exported = self.module, self._exported(checkpoint, entry.model_prefix)
        lost = format_1.lost_weights(dict(module.named_parameters()), checkpoint)
        reinitialize_lost_weights(self.files.store, self.stage, self.model, lost)
        saved_keys = set(checkpoint["state_dict"])
        exported = dict(in_form_of(saved_keys, exported))
        checkpoint["state_dict"].update({key: value for key, value in exported.items() if key in saved_keys})
        call_on_load_checkpoint(self.trainer, checkpoint)
        omitted_weights.refuse_changed_constructor(self.model, entry)
        omitted_weights.add_kept_values(checkpoint["state_dict"], entry)
        checkpoint["state_dict"].update({key: value for key, value in exported.items() if key not in saved_keys})
        found, added_later = load_state(module, checkpoint["state_dict"]), added_submodules(*entry.all_attributes)
        if keys := mismatched_keys(found, strict=module.strict_loading, added_later=added_later):
            raise StagewiseError(
                f"{self.files.weights or self.files.checkpoint} no longer fits the model's code: {some_of(keys)}. "
                f"Undo the change to the code, or train again: stagewise redo {self.stage.name}"
            )

    def _exported(self, checkpoint: dict[str, Any], prefix: str) -> dict[str, Any]:
        """The result's weights, under the module's keys."""
        path = self.files.weights
        if path is None or self.stage.settings.adapter:  # that file holds the adapter merged
            return result_weights(checkpoint)
        try:
            if self.stage.settings.is_sharded:  # one tensor at a time, beside the model
                tensors = {key: LazyTensor(stored) for key, stored in open_checkpoint(path).content.items()}
            else:
                tensors = load_file(path)  # type: ignore[assignment]
            return {prefix + key: tensor for key, tensor in tensors.items() if not extra_state.is_within(key)}
        except (SafetensorError, UnreadableCheckpoint) as error:
            raise StagewiseError(f"{path} is damaged ({error}). Remove it, and it is converted again.") from None

    def _load_datamodule(self, checkpoint: dict[str, Any], entry: StageEntry) -> None:
        datamodule, changes = self.providers.datamodule, entry.processes[0].data
        restore_datamodule(datamodule, checkpoint)
        if datamodule is not None and changes and changes["datamodule"]:
            AttributeTracker.of_data({"": datamodule}, self.module).restore(changes["datamodule"], self.module.device)

    def _check_answers(self, step: int) -> None:
        """Raise unless the model answers the probe as it did in training."""
        recorded, settings = self.files.probe(), self.stage.settings.trainer
        if recorded is None or recorded.step != step:
            return
        if not self.has_trained_dtype:  # outputs may legitimately differ in this dtype, so check in training's
            with generators_restored():
                as_trained = RestoredStage(
                    self.stage, self.files, self.process_group, weights_precision(settings.precision)
                )
                as_trained.set_up(with_data=self.with_data)
                as_trained.finish()
            return
        with self.process_group.as_single_process():
            difference = probe.difference_from_training(self.module, recorded, settings)
        if difference:
            raise StagewiseError(self._mismatch(difference))

    def _refuse_lost_attributes(self, entry: StageEntry) -> None:
        """Raise for unsaved attributes that the probe may miss, such as those that only a step uses."""
        changed = [label for label in entry.unsaved_attributes if label not in entry.processes[0].iterators]
        if not changed or self.files.probe() is None or overridden_anywhere(self.trainer, "on_load_checkpoint"):
            return
        mentions, names = Mentions(self.trainer), {label: label.rpartition(".")[2] for label in changed}
        if lost := [label for label, name in names.items() if mentions.at_epochs(name) and mentions.in_answers(name)]:
            raise StagewiseError(
                f"The model of {self.files.folder} cannot be rebuilt as it was trained: an epoch hook has changed "
                f"{some_of(lost, 4)}, which no checkpoint can hold. Keep such state in numbers, text or tensors, and "
                f"train again. To use the model without that state, remove {self.files.folder / PROBE}."
            )

    def _mismatch(self, difference: str) -> str:
        seed = self.files.entry.hash_seed if self.files.entry else None
        other_seed = f"Python must be started with PYTHONHASHSEED={seed}; or " if hash_seeds.current() != seed else ""
        return (
            f"The model that was rebuilt from {self.files.folder} is not the one that was trained: on samples that "
            f"training recorded, {difference}. Either {other_seed}its code or files have changed, so undo that; or it "
            "keeps state that no checkpoint holds, such as a global variable, so save that in on_save_checkpoint or "
            "get_extra_state, and train again. To use the rebuilt model anyway, remove "
            f"{self.files.folder / PROBE}."
        )


def _ignores_stage(owner: LightningModule | LightningDataModule) -> bool:
    """Whether its `setup` does the same for every stage, as it never reads that argument."""
    setup = type(owner).setup
    if not inspect.isfunction(setup) or setup.__code__.co_argcount != 2:
        return False
    argument = setup.__code__.co_varnames[1]
    # From Python 3.13 on, one instruction may load two variables, whose names it then holds as a tuple.
    operands = [instruction.argval for instruction in dis.get_instructions(setup)]
    return argument not in tree_leaves(operands)
