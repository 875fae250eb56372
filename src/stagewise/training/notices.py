"""Log messages at a stage's start and stop: how it differs from a plain Trainer, and where it is inexact."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, Timer

from stagewise.config.schema.consistency import smaller_micro_batch
from stagewise.config.schema.settings import Settings
from stagewise.data.position import BatchLayout
from stagewise.errors import how_to_continue
from stagewise.training.control.cadence import StageSpan
from stagewise.training.control.interruptions import Interrupted, OutOfTime
from stagewise.training.lightning.internals import overrides
from stagewise.training.lightning.stage_trainer import StageTrainer
from stagewise.training.parallel.ordered import NOT_BIT_IDENTICAL, OrderedStrategy
from stagewise.training.state.attempt_context import AttemptContext

log = logging.getLogger(__name__)

_INEXACT = "An exact resume is not guaranteed"


def announce_start(context: AttemptContext, span: StageSpan, *, steered_by_validation: bool) -> None:
    start_point, settings = context.start_point, context.stage.settings
    messages = [*context.loop.data.notices(), *_inexactness(context.trainer, settings, steered_by_validation)]
    if reason := context.folder.made_from.nondeterministic:
        messages.append(f"The stage is marked as inexact, as {reason}: a rerun may round differently.")
    if start_point.is_resume:
        messages += _changed_conditions(context.changed_conditions())
    if context.process_group.size > 1:
        messages += [f"{NOT_BIT_IDENTICAL}: {reason}" for reason in _dependence_on_processes(context)]
    for message in messages:
        log.warning("%s", message)
    goal = f"the end of {settings.epochs} epoch(s)" if span.end is None else f"step {span.end}"
    if settings.tokens and span.end is None:
        goal = f"{settings.tokens:,} tokens"
    if context.stage.stops_at is not None and not settings.debug:
        goal = f"step {context.stage.stops_at}"
    log.info("%s step %d, to %s.", "Resuming at" if start_point.is_resume else "Training from", context.loop.step, goal)


def announce_stop(step: int, interruption: type[Interrupted]) -> None:
    if interruption is OutOfTime:
        log.info("Stopped at step %d, and saved, because the job's time limit is near.", step)
    else:
        log.info("Stopped at step %d, and saved. To resume, %s.", step, how_to_continue())


def _inexactness(trainer: StageTrainer, settings: Settings, steered_by_validation: bool) -> Iterator[str]:
    callbacks = trainer.callbacks
    if steered_by_validation and settings.validation.every_minutes:
        yield f"{_INEXACT}: training depends on validation, and validation.every_minutes depends on the clock."
    if settings.stopping.max_minutes:
        yield f"{_INEXACT} if stopping.max_minutes ends the stage: that depends on the clock."
    if any(isinstance(callback, Timer) for callback in callbacks):
        yield f"{_INEXACT}: the Timer callback depends on the clock."


def _changed_conditions(changed: Mapping[str, tuple[Any, Any]]) -> Iterator[str]:
    if changed:
        changes = "; ".join(f"{key} was {before} and is {now}" for key, (before, now) in changed.items())
        yield f"Since the checkpoint, {changes}. Steps see the same samples, but results will not be bit-identical."


def _dependence_on_processes(context: AttemptContext) -> Iterator[str]:
    """Yield the reasons why a different number of processes would round differently."""
    settings, layout = context.stage.settings, context.loop.data.layout
    if context.gradient_sum == "fastest":
        if not settings.trainer.gradient_sum:
            yield "the gradients are summed in the fastest order. For the same bits, set trainer.gradient_sum: ordered."
        return
    if not (settings.loader.micro_batch_size or context.loop.data.source.parts[0].prebatched):
        yield f"without loader.micro_batch_size, their number sets that size. It is {layout.micro_batch_size} here."
    strategy = context.trainer.strategy
    assert isinstance(strategy, OrderedStrategy)
    if settings.trainer.compile and (strategy.statistics.norms or settings.trainer.strategy == "fsdp"):
        yield "with trainer.compile, the graph breaks at each BatchNorm, and under fsdp at each block."
    yield from strategy.rounding_differences()


def out_of_memory(error: Exception, layout: BatchLayout | None) -> str:
    """Return the first two sentences of PyTorch's error, followed by what to change."""
    remedy = "Use trainer.recompute, trainer.strategy: fsdp, a lower trainer.precision, or a GPU with more memory."
    if layout and layout.micro_batch_size > 1:
        size = smaller_micro_batch(layout.batch_size // layout.processes, layout.micro_batch_size // 2 + 1)
        remedy = (
            f"Set loader.micro_batch_size to {size}; it is {layout.micro_batch_size}. "
            "The batch size stays the same, and the stage resumes from its checkpoint."
        )
    sentences = str(error).splitlines()[0].split(". ")[:2]
    return f"{'. '.join(sentences).rstrip('.')}. {remedy}"


def announce_differences(context: AttemptContext, provider: Any, *, validates: bool) -> None:
    """Log the differences from a plain Trainer, except on a resume. `provider` provides the training data."""
    if context.start_point.is_resume:
        return
    messages = list(_general_differences(context))
    if context.train_module.has_user_hooks:
        messages += [*_seed_and_counter_differences(context), *_validation_differences(context, provider, validates)]
    for message in messages:
        log.info("%s", message)


def _general_differences(context: AttemptContext) -> Iterator[str]:
    if left_out := context.loop.data.samples_left_out():
        samples = "1 sample is" if left_out == 1 else f"{left_out} samples are"
        yield f"{samples} left out of each epoch, as only full batches are used."
    data, start = context.loop.data, context.start_point
    if data.members and start.position.earlier and not start.keeps_data:
        yield from data.members.notices()
    if any(isinstance(callback, StochasticWeightAveraging) for callback in context.trainer.callbacks):
        yield "The average of StochasticWeightAveraging starts with this stage, and is its result."


def _seed_and_counter_differences(context: AttemptContext) -> Iterator[str]:
    start, trainer = context.start_point.stage_start, context.trainer
    yield "Shuffling and dropout are seeded for each step, so they draw different numbers than under a plain Trainer."
    if start:
        yield f"global_step and current_epoch count from the start of the run; this stage starts at step {start}."
    if start and trainer.own_steps_were_read:
        yield "trainer.estimated_stepping_batches is the length of this stage alone."
    if not context.module.automatic_optimization:
        yield "global_step counts each batch once, however many optimizer steps the module takes in it."


def _validation_differences(context: AttemptContext, provider: Any, validates: bool) -> Iterator[str]:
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
