"""Saves a stage's checkpoints on all ranks, and makes one of them the result."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagewise.checkpoints.async_writes import AsyncWriter
from stagewise.checkpoints.retention import RetentionPolicy
from stagewise.checkpoints.state_dicts import result_weights
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.store.folders import PROBE
from stagewise.training.control.cadence import is_milestone
from stagewise.training.control.controller import Controller
from stagewise.training.logs.metrics_logger import MetricsWriter
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.training.state.checkpoint_reuse import refuse_step_beyond
from stagewise.training.state.checkpoint_writer import CheckpointWriter
from stagewise.training.state.step_provenance import SpanRecorder, StepRecorder
from stagewise.training.state.training_state import TrainingState

if TYPE_CHECKING:
    from stagewise.training.state.shard_writer import ShardWriter

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank calls these methods. Only rank 0 has a `writer`."""

    def __init__(
        self,
        state: TrainingState,
        controller: Controller,
        metrics: MetricsWriter | None,
        recorder: SpanRecorder | StepRecorder | None,
        answer_probe: Callable[[Mapping[str, Any], Sequence[Path]], None],
    ) -> None:
        self.state = state
        self.context = state.context
        self.controller = controller
        self.writer: CheckpointWriter | None = None
        self.answer_probe = answer_probe
        self.writes = AsyncWriter()
        self.shard_writer = _shard_writer(self.context)
        if metrics is not None and recorder is not None:
            folder, stage = self.context.folder, self.context.stage
            self.writer = CheckpointWriter(folder, stage, metrics, self.shard_writer, recorder)

    def note_first_weights(self) -> None:
        if self.writer:
            self.writer.note_first_weights(self.context.module)

    def begin(self, *, validates: bool, steered_by_validation: bool) -> None:
        """Record what this attempt runs with, and what its result will depend on."""
        if self.writer is None:
            return
        stage, start_point = self.context.stage, self.context.start_point
        refuse_changed_files(stage)  # again, now that code and data have been read
        best = self.controller.best_step()
        if best is not None and (problem := self.writer.problem_with_best(best)):
            log.warning("Unless a later step is better, this stage cannot finish. %s", problem)
        conditions = []
        steered_by_validation |= self.state.dependence.on_validation
        if steered_by_validation:
            conditions.append("validation")
        if stage.start not in (None, start_point.stage_start):
            conditions.append("length")  # a callback ended the parent early, so `steps` and `until_step` differ
        step = self.context.loop.step
        self.writer.begin(step, conditions)
        self.writer.recorder.begin(
            step, is_resume=start_point.is_resume, validates=validates, is_steered=steered_by_validation
        )

    def raise_failed_write(self) -> None:
        self.writes.settle(wait=False)

    def save(self, *, wait: bool, is_last: bool = False) -> None:
        """Without `wait`, this returns once the state is copied, and the file is written in the background."""
        controller, step = self.controller, self.context.loop.step
        began = controller.clock()
        checkpoint = self.state.checkpoint()
        # First, as other jobs may take a milestone as soon as it is on disk.
        self._record_answers(result_weights(checkpoint), is_last=is_last)
        own_part = (
            self.shard_writer.own_part(checkpoint, self.context.module, is_last=is_last)
            if self.shard_writer
            else checkpoint
        )
        if self.writer:
            best = next(iter(controller.selection.ranked()), None)
            self.writes.submit(
                self.writer.prepare(self._retention_policy(), best, is_last=is_last), own_part, wait=wait
            )
        elif self.shard_writer:
            write = partial(self.shard_writer.write, path=self.context.folder.checkpoint_at(step), keep=False)
            self.writes.submit(write, own_part, wait=wait)
        if wait:
            self.context.process_group.barrier()  # no rank may exit before the file is on disk
        controller.note_save(began, waited=wait, longest_write=self.writer.longest_write if self.writer else 0)

    def _retention_policy(self) -> RetentionPolicy:
        context, selection = self.context, self.controller.selection
        ranked = [validation.step for validation in selection.ranked(self.controller.span.start)]
        rollbacks = context.start_point.rollbacks
        return RetentionPolicy(context.loop.step, ranked, selection.count_to_keep, context.stage.recovery, rollbacks)

    def _record_answers(self, weights: Mapping[str, Any], *, is_last: bool) -> None:
        """Record the probe's outputs if this checkpoint may become the result, or is a milestone."""
        folder, step, best_step = self.context.folder, self.context.loop.step, self.controller.best_step()
        paths = [folder.path / PROBE] if (is_last if best_step is None else best_step == step) else []
        if is_milestone(self.context.stage.checkpointing, step):
            paths.append(folder.probe_at(step))
        if paths:
            self.answer_probe(weights, paths)

    def take_final_weights(self, changed: Mapping[str, Any]) -> None:
        """Put the weights that `on_train_end` has changed into the result. Only rank 0 writes."""
        step = self.context.loop.step
        is_result = self.controller.best_step() in (None, step)
        if self.writer and is_result and (weights := self.writer.replace_weights(step, changed)):
            self.answer_probe(weights, [self.context.folder.path / PROBE])

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Context that waits for a background write on exit."""
        try:
            yield
        finally:
            self.writes.close()

    def finish(self) -> None:
        """Record the stage as done, with its last or its best checkpoint as the result."""
        if self.writer is None:
            return
        context, reason = self.context, self.controller.selection.ended_by
        if reason is None and context.trainer.should_stop:
            reason = "a callback"
        reached, best = context.loop.step, self.controller.best_step()
        refuse_step_beyond(context.stage, reached)
        chosen = self.writer.finish(reached, best, reason or "its length", context.module)
        message = f"Finished at step {reached}, ended by {reason}." if reason else f"Finished at step {reached}."
        if context.stage.settings.select == "best":
            message += f" Its result is the best checkpoint, of step {chosen}."
        log.info("%s", message)


def _shard_writer(context: AttemptContext) -> "ShardWriter | None":
    strategy = context.stage.settings.trainer.strategy
    if strategy == "ddp" or context.process_group.size == 1:
        return None
    from stagewise.training.state.shard_writer import ShardWriter  # slow to import

    return ShardWriter(context.process_group, is_fsdp=strategy == "fsdp")
