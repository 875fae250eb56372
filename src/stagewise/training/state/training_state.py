"""A stage's whole state: its parts, and the checkpoint that they make together."""

import logging
from typing import Any

from lightning.pytorch import Callback

from stagewise.checkpoints.codec import encode, encode_hyperparameters
from stagewise.checkpoints.stage_entry import ENTRY_KEY, ProcessState, StageEntry
from stagewise.errors import some_of
from stagewise.store.records import FORMAT
from stagewise.training.control.loss_watch import LossWatch
from stagewise.training.control.selection import Selection
from stagewise.training.lightning.internals import dump_checkpoint
from stagewise.training.optim.ema import Average
from stagewise.training.providers import SplitProviders
from stagewise.training.state.adapter_state import AdapterState
from stagewise.training.state.attribute_state import StartAttributeState, TrainedAttributeState
from stagewise.training.state.callback_state import CallbackState
from stagewise.training.state.data_state import DataState
from stagewise.training.state.dependence_state import DependenceState
from stagewise.training.state.optimizer_state import GradientState, OptimizerState, WarmupState
from stagewise.training.state.parts import Fields, StateContext, StatePart
from stagewise.training.state.progress_state import LoggedValueState, ProgressState
from stagewise.training.state.skip_state import SkipState
from stagewise.training.state.token_state import TokenState
from stagewise.training.state.weight_state import MovingAverageState, WeightState

log = logging.getLogger(__name__)

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class TrainingState:
    """Passes each event on to all parts. New state takes a `StatePart` here, and its fields in `StageEntry`."""

    def __init__(
        self,
        context: StateContext,
        providers: SplitProviders,
        callbacks: list[Callback],
        selection: Selection,
        average: Average | None,
        loss_watch: LossWatch,
    ) -> None:
        self.context = context
        self.start_attributes = StartAttributeState(context)
        self.weights = WeightState(context)
        self.tokens = TokenState(context)
        self.data = DataState(context, providers)
        self.callbacks = CallbackState(context, callbacks)
        self.attributes = TrainedAttributeState(context, self.callbacks)
        self.warmup = WarmupState(context)
        self.dependence = DependenceState(context)
        self.skips = SkipState(context, loss_watch)
        # In the order of restoring. Attributes come after weights, whose loading may set some.
        self.parts: list[StatePart] = [
            AdapterState(context),
            self.start_attributes,
            self.weights,
            self.data,
            self.tokens,
            self.callbacks,
            OptimizerState(context, self.callbacks),
            self.warmup,
            self.attributes,
            LoggedValueState(context),
            GradientState(context),
            ProgressState(context, selection),
            MovingAverageState(context, average),
            self.skips,
            self.dependence,
        ]
        self.objects_left_out: set[str] = set()  # the hyperparameters that the log has named

    def restore_after_setup(self) -> None:
        for part in self.parts:
            part.restore_after_setup()

    def restore_after_optimizers(self) -> None:
        for part in self.parts:
            part.restore_after_optimizers()

    def restore_after_start(self) -> None:
        for part in self.parts:
            part.note_start()
        for part in self.parts:
            part.restore_after_start()
        self.context.start_point.release()

    def checkpoint(self) -> dict[str, Any]:
        """The state as a checkpoint holds it, without the curves. All processes call this; the first one's counts."""
        process_fields: Fields = {}
        for part in self.parts:
            process_fields.update(part.save_for_process())
        checkpoint = dump_checkpoint(self.context.trainer)
        fields: Fields = {}
        for part in self.parts:
            fields.update(part.save(checkpoint))
        processes = self.context.process_group.gather(ProcessState(**process_fields))
        checkpoint[ENTRY_KEY] = StageEntry(format=FORMAT, processes=processes, **fields).plain()
        encoded = {key: self._encode(key, value) for key, value in checkpoint.items()}
        # These are read without `decode`. They hold no secret, but may hold a text that equals one.
        encoded[ENTRY_KEY].update({key: checkpoint[ENTRY_KEY][key] for key in ("stage", "config", "blocks")})
        return encoded

    def _encode(self, key: str, value: Any) -> Any:
        """One entry of the checkpoint, in a form that loads without running code."""
        if key.endswith("hparams_type"):
            return value.__name__  # for a name, Lightning makes a dict with attribute access
        if key not in _HYPERPARAMETERS:
            return encode(value, f"checkpoint[{key!r}]")
        encoded, objects = encode_hyperparameters(value)
        if unnamed := [name for name in objects if name not in self.objects_left_out]:
            self.objects_left_out.update(unnamed)
            log.info("Hyperparameters that are objects stay out of checkpoints: %s.", some_of(unnamed))
        return encoded
