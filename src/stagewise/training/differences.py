"""Says where a stage does otherwise than a plain Trainer would. docs/reference/models.md lists the same."""

import logging
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging

from stagewise.training.lightning.internals import overrides
from stagewise.training.state.context import StateContext

log = logging.getLogger(__name__)


def announce_differences(context: StateContext, provider: Any, *, validates: bool) -> None:
    """Once in a stage's log: a resume does not repeat them. `provider` is that of the training data."""
    if context.start_point.is_resume:
        return
    messages = list(_of_any_model(context))
    if context.train_module.has_user_hooks:
        messages += [*_of_counting(context), *_of_validation(context, provider, validates)]
    for message in messages:
        log.info("%s", message)


def _of_any_model(context: StateContext) -> Iterator[str]:
    if left_out := context.loop.data.samples_left_out():
        samples = "1 sample is" if left_out == 1 else f"{left_out} samples are"
        yield f"{samples} left out of each epoch, which holds whole steps only."
    if any(isinstance(callback, StochasticWeightAveraging) for callback in context.trainer.callbacks):
        yield "The average of StochasticWeightAveraging starts with this stage, and is its result."


def _of_counting(context: StateContext) -> Iterator[str]:
    start, trainer = context.start_point.stage_start, context.trainer
    yield "Shuffling and dropout are seeded for each step, so they draw other numbers than under a plain Trainer."
    if start:
        yield f"global_step and current_epoch count from the start of the run; this stage starts at step {start}."
    if start and trainer.own_steps_were_read:
        yield "trainer.estimated_stepping_batches is the length of this stage alone."
    if not context.module.automatic_optimization:
        yield "global_step counts each batch once, however many optimizer steps the module takes in it."


def _of_validation(context: StateContext, provider: Any, validates: bool) -> Iterator[str]:
    module = context.module
    if validates:
        yield "No sanity check runs before the first step."
        return
    lacks_loader = isinstance(provider, LightningModule | LightningDataModule) and not overrides(
        provider, "val_dataloader"
    )
    if overrides(module, "validation_step") and context.stage.settings.has_split("validation") and not lacks_loader:
        yield (
            f"{type(module).__name__} is validated only after the stage, so its validation hooks do not run during "
            "training. To validate after each epoch, as a plain Trainer does, set validation.every_epochs to 1."
        )
