"""Applies all of a stage's ramps, and says what values they have."""

from contextlib import AbstractContextManager
from typing import Any

from stagewise.config.ramps import BATCH_SIZE, kind_of, ramps_of
from stagewise.errors import errors_about
from stagewise.store.metrics_table import RAMP
from stagewise.training.lightning.internals import user_callbacks
from stagewise.training.model.ramped_attributes import RampedAttributes, held_arguments
from stagewise.training.state.attempt_context import AttemptContext


class RampState:
    """A ramp's value follows from the step, so a checkpoint holds no state for it.

    The loaders apply the ramps of the data, and `StepSettings` those of the optimizers.
    """

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.ramps = ramps_of(context.stage.settings.ramps)
        self.of_data = ramps_of(context.stage.settings.ramps, "data attribute", "mixture weight")
        self.attributes = RampedAttributes(context.stage, context.module)
        self._can_be_ramped: dict[str, bool] = {}  # by key; it takes a look at the code

    def note_model_as_built(self) -> None:
        start = self.context.start_point
        of_parent = start.saved.config.get("ramps", {}) if start.kind in ("full", "weights") else {}
        self.attributes.note_as_built(of_parent, user_callbacks(self.context.trainer).values())

    def check_data(self) -> None:
        """Raise for a ramp that cannot take effect on the data, once that is built."""
        context = self.context
        for key, ramp in self.ramps.items():
            if key in self.of_data or key == BATCH_SIZE:
                with errors_about(context.stage.where("ramps", key)), context.process_group.as_single_process():
                    context.loop.data.attributes.check(key, ramp)

    def before_step(self) -> None:
        self.attributes.set_for(self.context.loop.step)

    def around_micro_batch(self) -> AbstractContextManager[None]:
        """A data module's batch hooks may read its attributes."""
        return self.context.loop.data.attributes.at(self.of_data, self.context.loop.step)

    def row(self) -> dict[str, float]:
        """The values of the step that has just ended, for metrics.csv. All processes call this."""
        loop = self.context.loop
        values = {key: ramp.at(loop.step - 1) for key, ramp in self.ramps.items()}
        values |= self.attributes.logged(loop.step - 1) | loop.data.attributes.logged(self.of_data, loop.step - 1)
        row = {RAMP + key: value for key, value in values.items()}
        return row | loop.data.mixture_metrics(loop.position, loop.step)

    def held(self) -> dict[str, float]:
        """Return `StageEntry.held`."""
        data = self.context.loop.data

        def value_of(key: str) -> Any:
            is_of_model = kind_of(key) == "model attribute"
            value = self.attributes.unramped_value(key) if is_of_model else data.attributes.value_of(key)
            if key not in self._can_be_ramped:
                owner = self.attributes if is_of_model else data.attributes
                self._can_be_ramped[key] = key in self.ramps or owner.can_be_ramped(key)
            return value if self._can_be_ramped[key] else None

        return {BATCH_SIZE: data.unramped_layout.batch_size, **held_arguments(self.context.stage.settings, value_of)}
