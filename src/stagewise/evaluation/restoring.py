"""The one way in which a trained stage comes back: for validation, test, predictions, ONNX and `stagewise.load`.

It goes through what training did before its first step, then loads all that the checkpoint holds of the model, and
then checks the model against the answer that training recorded.
"""

import dis
import inspect
import logging
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from safetensors import SafetensorError
from safetensors.torch import load_file

from stagewise import hash_seeds
from stagewise.checkpoints import checksums, single_file
from stagewise.checkpoints.codec import decode
from stagewise.checkpoints.state_dicts import result_weights
from stagewise.config.instantiate import locate
from stagewise.config.schema.value_types import Split
from stagewise.config.tree import TARGET
from stagewise.data.seeds import derive_seed, generators_restored, reseed
from stagewise.data.tabular.blocks import Blocks
from stagewise.data.tabular.tables import TABLE, TableLayout
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.stages import Stage
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.store.folders import StageFolder
from stagewise.training.lightning.stage_trainer import build_callbacks, build_trainer
from stagewise.training.model import probe
from stagewise.training.model.attributes import AttributeTracker
from stagewise.training.model.building import build_module, user_model
from stagewise.training.model.initialization import reinitialize_lost_weights
from stagewise.training.model.saved_attributes import restore_attributes
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.providers import SplitProviders
from stagewise.training.state import left_out
from stagewise.weights.formats import extra_state
from stagewise.weights.formats.envelopes import ENTRY_KEY
from stagewise.weights.loading.loader import load_weights
from stagewise.weights.loading.matching import load_state, mismatched_keys

log = logging.getLogger(__name__)

# The averages are in the checkpoint's state dict.
_FOR_TRAINING_ONLY = (Checkpoint, StochasticWeightAveraging, WeightAveraging)


def weights_precision(precision: str) -> str:
    """The precision without autocast."""
    return precision if precision.endswith("true") else "32-true"


class StageFiles:
    """What a finished stage has stored. Of a folder that was copied, only config and weights may be left."""

    def __init__(self, folder: Path, checkpoint: Path | None, weights: Path | None) -> None:
        self.folder, self.checkpoint, self.weights = folder, checkpoint, weights
        self.blocks = Blocks.load(folder / "blocks.json") if (folder / "blocks.json").exists() else None
        self.section: dict[str, Any] = decode(single_file.load(checkpoint)[ENTRY_KEY]) if checkpoint else {}

    @classmethod
    def of(cls, stage: Stage) -> "StageFiles":
        """For a job."""
        refuse_changed_files(stage)
        folder = StageFolder(stage.fingerprint)
        return cls(folder.path, checksums.final_checkpoint(stage.fingerprint), folder.model)

    @property
    def table(self) -> TableLayout | None:
        stored = self.section.get("table")
        return TableLayout(**stored) if stored else None

    def probe(self) -> probe.Probe | None:
        return probe.Probe.load(self.folder / probe.FILE_NAME)


class RestoredStage:
    """Call `set_up`, then either a method of `trainer` after `expect_second_setup`, or `finish`."""

    def __init__(
        self, stage: Stage, files: StageFiles, process_group: ProcessGroup, precision: str, **options: Any
    ) -> None:
        """`options` go to the trainer."""
        self.stage, self.files, self.process_group = stage, files, process_group
        self.has_trained_dtype = weights_precision(precision) == weights_precision(stage.settings.trainer.precision)
        self.module = build_module(stage, files.blocks)
        self.splits = SplitProviders(stage.settings, self.module, files.blocks, process_group, files.table)
        reseed(derive_seed(stage.settings.seed, "callbacks"))
        callbacks = [callback for callback in build_callbacks(stage) if not isinstance(callback, _FOR_TRAINING_ONLY)]
        limits = files.section.get("limits", {})
        options.update({name: limits[name] for name in ("max_steps", "max_epochs") if name in limits})
        self.trainer = build_trainer(
            stage, process_group, precision, self._load, callbacks=callbacks, logger=False, **options
        )
        self.trainer.count_own_steps = lambda: limits.get("own_steps", float("inf"))
        self.with_data = True

    @property
    def model(self) -> torch.nn.Module:
        """The user's own."""
        return user_model(self.module)

    def set_up(self, *, with_data: bool = True) -> None:
        """As Lightning does for `fit`: there, code builds layers and splits, and measures its data."""
        trainer, module, self.with_data = self.trainer, self.module, with_data
        if with_data and (self.may_have_datamodule or self._lacks_table_layout):
            self.splits.build_training(self.files.section.get("place", {}).get("epoch", 0))
        trainer.strategy.connect(module)
        trainer._data_connector.attach_data(module, datamodule=self.splits.datamodule)
        trainer.state.fn, trainer.state.stage = TrainerFn.FITTING, RunningStage.TRAINING
        if with_data:
            reseed(derive_seed(self.stage.settings.seed, "setup"))
            trainer._data_connector.prepare_data()
            self.splits.seed_next_setup(self.splits.datamodule)
            if self.splits.datamodule is not None:
                self.splits.datamodule.setup(stage=TrainerFn.FITTING)
            module.setup(stage=TrainerFn.FITTING)
        call._call_configure_model(trainer)

    @property
    def may_have_datamodule(self) -> bool:
        spec, recorded = self.stage.settings.split("training"), self.files.section.get("has_datamodule")
        if spec is None or recorded is not None:
            return bool(recorded)
        target = locate(spec[TARGET])
        return not isinstance(target, type) or issubclass(target, LightningDataModule)

    @property
    def _lacks_table_layout(self) -> bool:
        """The first release recorded none, so the training table has to show it."""
        return self.files.table is None and (self.stage.settings.split("training") or {}).get(TARGET) == TABLE

    def provider_of(self, split: Split) -> Any:
        return self.splits.provider_of(split, self.trainer)

    def expect_second_setup(self, provider: Any) -> LightningDataModule | None:
        """For Lightning's `setup` of validation or test. Returns the data module to give to the trainer."""
        datamodule = provider if isinstance(provider, LightningDataModule) else self.splits.datamodule
        done_already = [own for own in (self.splits.datamodule, self.module) if own is not None and _ignores_stage(own)]
        if datamodule is not None and datamodule is not provider:  # it is there for its batch hooks only
            done_already.append(datamodule)
        if (datamodule or self.module) not in done_already:
            self.splits.seed_next_setup(datamodule)
        for owner in done_already:  # which may not bear a second call
            vars(owner)["setup"] = lambda stage: None
        return datamodule

    def finish(self, provider: Any = None, split: Split = "validation") -> None:
        """For use outside Lightning's loops."""
        trainer = self.trainer
        trainer.state.fn, trainer.state.stage = TrainerFn.PREDICTING, RunningStage.PREDICTING
        if split == "test" and isinstance(provider, LightningModule | LightningDataModule):
            trainer._data_connector.attach_data(self.module, datamodule=self.expect_second_setup(provider))
            if provider is not self.splits.provider:
                provider.prepare_data()
            provider.setup(stage=TrainerFn.TESTING)
        trainer._checkpoint_connector._restore_modules_and_callbacks()
        self.module.eval()

    def _load(self) -> None:
        """Lightning calls this after `setup`, where it would load a checkpoint."""
        device = self.trainer.strategy.root_device
        if self.files.checkpoint is None:
            assert self.files.weights is not None
            load_weights(self.model, self.files.weights, prefix="")
            return
        checkpoint = decode(single_file.load(self.files.checkpoint))
        self._load_counters(checkpoint)
        self._load_weights(checkpoint)
        self.module.to(device)
        self._load_companions(checkpoint)
        restore_attributes(self.module, checkpoint[ENTRY_KEY], device)
        self._check(checkpoint["global_step"])

    def _load_counters(self, checkpoint: dict[str, Any]) -> None:
        loop = self.trainer.fit_loop
        loop.load_state_dict(checkpoint["loops"]["fit_loop"])
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = checkpoint["global_step"]
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = checkpoint["global_step"]

    def _load_weights(self, checkpoint: dict[str, Any]) -> None:
        """The model's tensors come from the exported file; the rest, such as a loss's own, from the checkpoint."""
        module, exported = self.module, self._exported(checkpoint)
        reinitialize_lost_weights(self.model, self.stage, left_out.lost_weights(module, checkpoint))
        saved_keys = set(checkpoint["state_dict"])
        checkpoint["state_dict"].update({key: value for key, value in exported.items() if key in saved_keys})
        call._call_lightning_module_hook(self.trainer, "on_load_checkpoint", checkpoint)
        left_out.refuse_other_build(self.model, checkpoint[ENTRY_KEY]["model_prefix"], checkpoint)
        left_out.complete_state(checkpoint)
        checkpoint["state_dict"].update({key: value for key, value in exported.items() if key not in saved_keys})
        if keys := mismatched_keys(load_state(module, checkpoint["state_dict"]), strict=module.strict_loading):
            raise StagewiseError(
                f"{self.files.weights or self.files.checkpoint} no longer fits the model's code: {some_of(keys)}. "
                "Undo the change to the code, or set a new `version` to train again."
            )

    def _exported(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        path, prefix = self.files.weights, checkpoint[ENTRY_KEY]["model_prefix"]
        if path is None:
            return result_weights(checkpoint)
        try:
            return {prefix + key: tensor for key, tensor in load_file(path).items() if not extra_state.is_within(key)}
        except SafetensorError as error:
            raise StagewiseError(f"{path} is damaged ({error}). Remove it, and it is converted again.") from None

    def _load_companions(self, checkpoint: dict[str, Any]) -> None:
        """The data module and the callbacks."""
        datamodule = self.splits.datamodule
        if datamodule is not None:
            if type(datamodule).__qualname__ in checkpoint:
                datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
            saved = checkpoint[ENTRY_KEY]["processes"][0].get("data")
            if saved and saved["datamodule"]:
                AttributeTracker.of_data({"": datamodule}, self.module).restore(saved["datamodule"], self.module.device)
        call._call_callbacks_on_load_checkpoint(self.trainer, checkpoint)
        call._call_callbacks_load_state_dict(self.trainer, checkpoint)

    def _check(self, step: int) -> None:
        recorded, settings = self.files.probe(), self.stage.settings.trainer
        if recorded is None or recorded.step != step:
            return
        if not self.has_trained_dtype:  # another dtype may rightly answer otherwise, so the check needs training's
            with generators_restored():
                as_trained = RestoredStage(
                    self.stage, self.files, self.process_group, weights_precision(settings.precision)
                )
                as_trained.set_up(with_data=self.with_data)
                as_trained.finish()
        elif difference := probe.difference_from_training(self.module, recorded, settings):
            raise StagewiseError(self._mismatch(difference))

    def _mismatch(self, difference: str) -> str:
        seed = self.files.section.get("hash_seed")
        other_seed = f"Python must be started with PYTHONHASHSEED={seed}; or " if hash_seeds.current() != seed else ""
        return (
            f"The model that was rebuilt from {self.files.folder} is not the one that was trained: on samples that "
            f"training recorded, {difference}. Either {other_seed}its code or files have changed, so undo that; or it "
            "keeps state that no checkpoint holds, such as a global variable, so save that in on_save_checkpoint or "
            "get_extra_state, and train again with a new `version`. To use the rebuilt model all the same, remove "
            f"{self.files.folder / probe.FILE_NAME}."
        )


def _ignores_stage(owner: LightningModule | LightningDataModule) -> bool:
    """Whether its `setup` does the same for every stage, as it never reads that argument."""
    setup = type(owner).setup
    if not inspect.isfunction(setup) or setup.__code__.co_argcount != 2:
        return False
    name = setup.__code__.co_varnames[1]
    uses = (own.argval if isinstance(own.argval, tuple) else (own.argval,) for own in dis.get_instructions(setup))
    return not any(name in names for names in uses)
