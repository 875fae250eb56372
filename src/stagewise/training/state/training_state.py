"""A stage's whole state: into a checkpoint, and out of its own or its parent's."""

import dataclasses
import logging
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.trainer import call
from torch.utils._pytree import tree_any

from stagewise.checkpoints.codec import encode, encode_hyperparameters
from stagewise.checkpoints.state_dicts import model_weights, under
from stagewise.data.loading.training_data import generation
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.fingerprints import data_identity, digest
from stagewise.plan.stages import Stage, scheduler_key
from stagewise.store.folders import FORMAT, StageFolder
from stagewise.training.lightning.fit_loop import StageLoop
from stagewise.training.lightning.stage_trainer import StageTrainer
from stagewise.training.lightning.swa import SwaAdapter
from stagewise.training.model.attributes import AttributeTracker, SavedAttributes
from stagewise.training.model.building import hugging_face_files, model_prefix, user_model
from stagewise.training.model.initialization import reinitialize_lost_weights
from stagewise.training.model.shared_module import SharedModule, spans_stage
from stagewise.training.optim import foreign, handoff
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state import left_out
from stagewise.training.state.data_changes import DataChanges
from stagewise.training.state.start_point import StartPoint
from stagewise.weights.formats.envelopes import EMA_KEY, ENTRY_KEY
from stagewise.weights.loading.matching import load_state, mismatched_keys, untied_pair
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class State:
    """Its methods come in the order in which a stage calls them."""

    def __init__(
        self,
        stage: Stage,
        start_point: StartPoint,
        trainer: StageTrainer,
        loop: StageLoop,
        process_group: ProcessGroup,
        callbacks: list[Callback],
    ) -> None:
        self.stage, self.start_point, self.trainer, self.loop, self.process_group = (
            stage,
            start_point,
            trainer,
            loop,
            process_group,
        )
        settings = stage.settings
        self.callback_specs = {
            callback.state_key: digest(spec) for callback, spec in zip(callbacks, settings.callbacks, strict=True)
        }
        self.spanning_callbacks = [
            callback.state_key
            for callback, spec in zip(callbacks, settings.callbacks, strict=True)
            if isinstance(callback, StochasticWeightAveraging)
            or (stage.reads_length("callbacks") and self._holds_length(spec))
        ]
        self.built: list[handoff.BuiltOptimizer] = []
        self.attributes: AttributeTracker | None = None
        self.data: DataChanges | None = None  # where the user has hooks
        self.swa: SwaAdapter | None = None
        self.before_start: AttributeTracker | None = None
        self.set_at_start: SavedAttributes = {}  # by the hooks that start a fit, which evaluation does not call
        self.left_out: left_out.LeftOutWeights | None = None
        self.objects_left_out: list[str] = []
        self.inherited: list[str] = []  # the keys that the stage before has filled

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    def _changed(self, *sections: str) -> bool:
        """Whether one of the sections differs from the parent's."""
        before, now = self.start_point.saved["config"], self.stage.settings.plain()
        return self.start_point.kind != "resume" and any(
            digest(before.get(key)) != digest(now.get(key)) for key in sections
        )

    def _holds_length(self, holder: Any) -> bool:
        settings = self.stage.settings
        length = settings.epochs or settings.steps or (settings.until_step or 0) - self.start_point.start
        return length in handoff.numbers_in(holder)

    def _spanning_schedulers(self) -> list[int]:
        """The numbers of those that the config gives this stage's length, and which so start again in each stage."""
        if isinstance(self.module, SharedModule):
            names = [name for name, scope in self.module.scopes.items() if scope["scheduler"]]
            return [number for number, name in enumerate(names) if self.stage.reads_length(scheduler_key(name))]
        if not self.stage.reads_length("model"):
            return []
        configs = self.trainer.lr_scheduler_configs
        spanning = [number for number, config in enumerate(configs) if self._holds_length(config.scheduler)]
        if len(spanning) < len(configs):
            log.warning(
                "The model gets the stage's length, but a scheduler of it does not show that number. Unless its "
                "settings differ, it goes on from the stage before. To start it again in each stage, take its length "
                "from trainer.estimated_stepping_batches."
            )
        return spanning

    @property
    def is_grafted(self) -> bool:
        return bool(self.stage.settings.init or self.stage.settings.zero)

    def warmup_start(self) -> int:
        goes_on = self.start_point.continues and not self._changed("warmup_steps")
        start: int = self.start_point.saved["warmup_start"] if goes_on else self.start_point.start
        return start

    def saved_average(self) -> dict[str, Any]:
        """Weights that were grafted on start a new average."""
        goes_on = self.start_point.kind == "resume" or (self.start_point.continues and not self.is_grafted)
        return dict(self.start_point.checkpoint.get(EMA_KEY, {})) if goes_on else {}

    def restore_weights(self) -> None:
        start_point, checkpoint = self.start_point, self.start_point.checkpoint
        self.left_out, self.before_start = left_out.LeftOutWeights(self.module), AttributeTracker.of_model(self.module)
        if start_point.kind == "resume":
            reinitialize_lost_weights(
                user_model(self.module), self.stage, left_out.lost_weights(self.module, checkpoint)
            )
        if start_point.continues:
            call._call_lightning_module_hook(self.trainer, "on_load_checkpoint", checkpoint)
        if start_point.kind in ("resume", "full", "weights"):
            left_out.refuse_other_build(user_model(self.module), start_point.saved["model_prefix"], checkpoint)
            left_out.complete_state(checkpoint)
            self.left_out.note_restored(checkpoint)
        if start_point.kind == "resume":
            self.trainer.length_was_read |= start_point.saved["length_was_read"]
            self._load_own_weights()
        elif start_point.kind in ("full", "weights"):
            self._inherit_weights()
        if start_point.continues:
            self._restore_companions()
        self.swa = SwaAdapter.of(self.trainer)

    @property
    def _own_share(self) -> dict[str, Any]:
        shares: list[dict[str, Any]] = self.start_point.saved["processes"]
        return shares[self.process_group.rank if self.process_group.rank < len(shares) else 0]

    @property
    def keeps_data(self) -> bool:
        """Whether the stage goes on in the data of its checkpoint."""
        return self.start_point.continues and self.start_point.saved["data"] == data_identity(self.stage.settings)

    def watch_data(self) -> DataChanges:
        """Before the loaders are made. A data module makes them as it stood when they were last rebuilt."""
        self.data = DataChanges(self.module, self.trainer.datamodule)  # type: ignore[attr-defined]
        if saved := self._saved_data():
            self.data.at_build = saved["at_build" if self._has_same_build() else "datamodule"]
            self.data.datamodule.restore(self.data.at_build, self.module.device)
        return self.data

    def _saved_data(self) -> dict[str, SavedAttributes] | None:
        return self._own_share.get("data") if self.keeps_data else None

    def _has_same_build(self) -> bool:
        built_for: int = self.start_point.saved["evidence"]["generation"]
        return built_for == generation(self.stage.settings, self.start_point.position.epoch)

    def _restore_data(self) -> None:
        if self.data and (saved := self._saved_data()):
            self.data.datamodule.restore(saved["datamodule"], self.module.device)
            self.data.parts.restore(saved["parts"] if self._has_same_build() else {}, self.module.device)

    def _load_own_weights(self) -> None:
        found = load_state(self.module, self.start_point.checkpoint["state_dict"])
        if keys := mismatched_keys(found, strict=self.module.strict_loading):
            raise StagewiseError(
                f"The model's code has changed since this stage's checkpoint was saved: {some_of(keys)}. "
                "Undo that change, or set a new `version` to train again."
            )

    def _inherit_weights(self) -> None:
        model, weights = user_model(self.module), model_weights(self.start_point.checkpoint)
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
                f"The stage before has other values for {pair[0]} and {pair[1]}, which this model ties. To keep "
                f"the first, write handoff: none and init: [{{from: stage:<name>, ignore: [{pair[1]}]}}]."
            )
        self.inherited = found.loaded
        if found.missing:
            log.info("New in this stage, and so not loaded: %s", ", ".join(found.missing))
        if found.unexpected:
            log.warning("No longer in the model, and so not loaded: %s", ", ".join(found.unexpected))
        loss = self.module.loss if isinstance(self.module, SharedModule) else None
        if isinstance(loss, torch.nn.Module) and not self._changed("loss", "losses"):
            loss.load_state_dict(under(self.start_point.checkpoint["state_dict"], "loss."))

    def _restore_companions(self) -> None:
        """The data module and the callbacks, but for those whose settings have changed."""
        checkpoint, datamodule = self.start_point.checkpoint, self.trainer.datamodule  # type: ignore[attr-defined]
        if self.keeps_data and datamodule is not None and type(datamodule).__qualname__ in checkpoint:
            datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
        checkpoint["callbacks"] = {
            key: state
            for key, state in checkpoint["callbacks"].items()
            if self.start_point.saved["callbacks"].get(key) == self.callback_specs.get(key)
            and (self.start_point.kind == "resume" or key not in self.spanning_callbacks)
        }
        call._call_callbacks_on_load_checkpoint(self.trainer, checkpoint)
        call._call_callbacks_load_state_dict(self.trainer, checkpoint)

    def restore_optimizers(self) -> None:
        start_point, trainer, checkpoint = self.start_point, self.trainer, self.start_point.checkpoint
        own = f"from step {start_point.start}"  # a schedule that spans this stage's steps is this stage's own
        known: list[str | None] = [own if trainer.own_steps_were_read else None] * len(trainer.lr_scheduler_configs)
        if isinstance(self.module, SharedModule):
            known = [digest(spec) + own * spans_stage(spec) for spec in self.module.schedules]
        self.built = handoff.as_built(trainer, known)
        if start_point.kind == "foreign":
            foreign.take_over(trainer, open_input(self.stage, str(self.stage.settings.continues)))
        if not start_point.continues or (start_point.kind != "resume" and start_point.step == 0):
            return
        names = start_point.saved["parameter_names"]
        if start_point.kind == "resume":
            if self.swa and self.swa.has_begun:  # the saved scheduler is that callback's
                checkpoint["lr_schedulers"] = []
            handoff.resume(trainer, checkpoint, names)
        else:
            parents = start_point.saved["optimizers"]
            handoff.hand_over(
                trainer,
                checkpoint,
                names,
                parents,
                self.built,
                other_model=self._changed("model"),
                restarted=self._spanning_schedulers(),
            )
        plugin = trainer.precision_plugin
        plugin.on_load_checkpoint(checkpoint)
        if type(plugin).__qualname__ in checkpoint:
            plugin.load_state_dict(checkpoint[type(plugin).__qualname__])

    def _note_start_attributes(self) -> None:
        """A tensor that a start hook computes, such as a copy of the first weights, keeps its first value."""
        assert self.before_start is not None
        saved = self.start_point.saved if self.start_point.kind == "resume" else {}
        if saved.get("conditions") == self.conditions():  # else it may rightly differ
            tensors = {
                path: {name: entry for name, entry in entries.items() if tree_any(torch.is_tensor, entry["value"])}
                for path, entries in saved.get("start_attributes", {}).items()
            }
            self.before_start.restore(tensors, self.module.device)
        self.set_at_start, self.before_start = self.before_start.changes(warns=False), None

    def restore_rest(self) -> None:
        """After the start hooks, which ran only once for a stage that was never interrupted."""
        self._note_start_attributes()
        self.attributes = AttributeTracker.of_model(self.module)
        if self.swa:
            self.swa.resume()
        start_point = self.start_point
        if not start_point.continues:
            return
        other_model = self._changed("model")
        if start_point.kind == "resume" or not (self._changed("model", "loss", "losses") or self.is_grafted):
            # Lightning's weight averaging keeps the weights in training under a key of its own.
            weights = start_point.checkpoint.get("current_model_state", start_point.checkpoint["state_dict"])
            self.module.load_state_dict(weights, strict=False)
        self._restore_data()
        own = self._own_share
        rescoped, remoded = self._changed("trainable", "frozen"), self._changed("modes")
        attributes = {
            path: {
                name: entry
                for name, entry in entries.items()
                if not ((rescoped and name.endswith(".requires_grad")) or (remoded and name == "training"))
            }
            for path, entries in own["attributes"].items()
        }
        has_other_parts = self._changed("model", "loss", "losses", "batch_transforms")
        self.attributes.restore(attributes, self.module.device, other_model=has_other_parts)
        if self.loop.position.step:
            logged = self.loop.epoch_loop.logged
            logged.restored_sums = (
                dict(own["epoch_sums"]) if self.process_group.rank < len(start_point.saved["processes"]) else {}
            )
            logged.restore({} if other_model else own.get("logged", {}), self.trainer)
            self.loop.restarts_epoch = other_model  # so that what the hook derives from the arguments is current
        self.trainer._logger_connector._callback_metrics.update(own["metrics"])
        for name, parameter in self.module.named_parameters():
            if name in start_point.saved["gradients"] and parameter.requires_grad:
                parameter.grad = start_point.saved["gradients"][name].to(parameter, copy=True)
        self.trainer.should_stop = start_point.kind == "resume" and start_point.saved["ended_by_callback"]

    def dump(self, own: dict[str, Any], average: dict[str, Any] | None) -> dict[str, Any]:
        """Every process calls this; the first one's result is the checkpoint. `own` goes into Stagewise's entry."""
        assert self.attributes is not None
        assert self.left_out is not None
        assert self.loop.data is not None
        trainer, module = self.trainer, self.module
        share = {
            "attributes": self.attributes.changes(),
            "data": self.data and self.data.dump(),
            "epoch_sums": self.loop.epoch_loop.logged.sums(),
            "logged": self.loop.epoch_loop.logged.entries(),
            "metrics": {name: value.detach().cpu() for name, value in trainer.callback_metrics.items()},
        }
        by_hand = () if module.automatic_optimization else module.named_parameters()
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if average is not None:
            checkpoint[EMA_KEY] = average
        checkpoint[ENTRY_KEY] = {
            **own,
            "stage": self.stage.name,
            "left_out": self.left_out.dump(checkpoint["state_dict"]),
            "start_attributes": self.set_at_start,
            "unsaved_attributes": self.attributes.unsaved,
            "hugging_face": hugging_face_files(user_model(module)),
            "format": FORMAT,
            "config": self.stage.settings.plain(),
            "model_prefix": model_prefix(module),
            "start": self.start_point.start,
            "start_place": dataclasses.asdict(self.start_point.start_position),
            "place": dataclasses.asdict(self.loop.position),
            "data": data_identity(self.stage.settings),
            "evidence": self.loop.data.evidence(),
            "hash_seed": StageFolder(self.stage.fingerprint).record().hash_seed,
            "batch_size": self.loop.data.layout.batch_size,
            "conditions": self.conditions(),
            "optimizers": self._as_built(),
            "parameter_names": [handoff.parameter_names(trainer, optimizer) for optimizer in trainer.optimizers],
            "gradients": {name: parameter.grad for name, parameter in by_hand if parameter.grad is not None},
            "callbacks": self.callback_specs,
            "processes": self.process_group.gather(share),
            "length_was_read": any(self.process_group.gather(trainer.length_was_read)),
            "ended_by_callback": trainer.should_stop,
        }
        return self._portable(checkpoint)

    def _as_built(self) -> list[handoff.BuiltOptimizer]:
        if self.swa and self.swa.has_begun:  # a later stage cannot go on with that callback's schedule
            return [{**built, "schedulers": {0: "SWALR"}} for built in self.built]
        return self.built

    def conditions(self) -> dict[str, Any]:
        """What is no part of the experiment, but decides the last bits."""
        assert self.loop.data is not None
        return {
            "torch": str(torch.__version__),
            "device": self.process_group.accelerator,
            "processes": self.process_group.size,
            "threads": torch.get_num_threads(),
            "micro_batch_size": self.loop.data.layout.micro_batch_size,
            "compile": self.stage.settings.trainer.compile,
        }

    def _portable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        portable = {}
        for key, value in checkpoint.items():
            if key in _HYPERPARAMETERS:
                portable[key], objects = encode_hyperparameters(value)
                if new := [name for name in objects if name not in self.objects_left_out]:
                    self.objects_left_out += new
                    log.info("Hyperparameters that are objects stay out of checkpoints: %s.", some_of(new))
            elif key.endswith("hparams_type"):
                portable[key] = value.__name__  # for a name, Lightning makes a dict with attribute access
            else:
                portable[key] = encode(value, f"checkpoint[{key!r}]")
        return portable
