"""Restores the user's callbacks, unless a new stage is to start them afresh."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging

from stagewise.plan.fingerprints import digest
from stagewise.training.lightning.internals import restore_callbacks
from stagewise.training.lightning.stock_callbacks import fit_stock_callbacks
from stagewise.training.lightning.swa import SwaAdapter
from stagewise.training.optim.handoff import numbers_in
from stagewise.training.state.parts import Fields, StateContext, StatePart


class CallbackState(StatePart):
    """Lightning saves the callbacks' states itself. This saves the settings that each one had."""

    def __init__(self, context: StateContext, callbacks: list[Callback]) -> None:
        """`callbacks` are those of the config, in its order."""
        super().__init__(context)
        pairs = list(zip(callbacks, context.stage.counted.callbacks, strict=True))
        self.digests = {callback.state_key: digest(spec) for callback, spec in pairs}
        self.spanning = {callback.state_key for callback, spec in pairs if self._spans_stage(callback, spec)}
        self.swa: SwaAdapter | None = None

    def _spans_stage(self, callback: Callback, spec: dict[str, Any]) -> bool:
        """Whether the callback works over the stage's length, and so starts again in each stage."""
        if isinstance(callback, StochasticWeightAveraging):
            return True
        return self.context.stage.reads_length("callbacks") and self.context.start_point.length in numbers_in(spec)

    def restore_after_setup(self) -> None:
        fit_stock_callbacks(self.context.trainer, self.context.stage)
        start_point = self.context.start_point
        if start_point.continues:
            checkpoint = start_point.checkpoint
            checkpoint["callbacks"] = {
                key: state for key, state in checkpoint["callbacks"].items() if self.goes_on(key)
            }
            restore_callbacks(self.context.trainer, checkpoint)
        self.swa = SwaAdapter.take_over(self.context.trainer)

    def goes_on(self, key: str) -> bool:
        start_point = self.context.start_point
        has_same_settings = start_point.saved.callbacks.get(key) == self.digests.get(key)
        return has_same_settings and (start_point.is_resume or key not in self.spanning)

    def restore_after_start(self) -> None:
        if self.swa:
            self.swa.resume()

    @property
    def swa_has_begun(self) -> bool:
        """Whether `StochasticWeightAveraging` has replaced the scheduler by its own."""
        return self.swa is not None and self.swa.has_begun

    def save(self, checkpoint: dict[str, Any]) -> Fields:
        return {"callbacks": self.digests}
