"""Takes a stage's checkpoints on all processes, and makes one of them its result."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from stagewise.checkpoints.state_dicts import result_weights
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.training.control.controller import Controller
from stagewise.training.logs.metrics_logger import MetricsWriter
from stagewise.training.model.probe import ProbeRecorder, answers_to
from stagewise.training.state.adoption import refuse_step_beyond
from stagewise.training.state.background import BackgroundWrites
from stagewise.training.state.checkpoint_writer import CheckpointWriter
from stagewise.training.state.earlier_steps import StepRecorder
from stagewise.training.state.keeping import Keeping
from stagewise.training.state.parts import StateContext
from stagewise.training.state.spans import SpanRecorder
from stagewise.training.state.training_state import TrainingState

if TYPE_CHECKING:
    from stagewise.training.state.share_writer import ShareWriter

log = logging.getLogger(__name__)


class Checkpointer:
    """Every process calls these methods. Only the first one has a writer and a probe."""

    def __init__(
        self,
        state: TrainingState,
        controller: Controller,
        metrics: MetricsWriter | None,
        recorder: SpanRecorder | StepRecorder | None,
    ) -> None:
        self.state = state
        self.context = state.context
        self.controller = controller
        self.writer: CheckpointWriter | None = None
        self.probe: ProbeRecorder | None = None
        self.writes = BackgroundWrites()
        self.shares = _share_writer(self.context)
        if metrics is not None and recorder is not None:
            folder, stage = self.context.folder, self.context.stage
            self.writer = CheckpointWriter(folder, stage, metrics, self.shares, recorder)
            self.probe = ProbeRecorder(folder.path, self.context.trainer, stage.settings.trainer)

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
        if steered_by_validation:
            conditions.append("validation")
        if stage.start not in (None, start_point.stage_start):
            conditions.append("length")  # a callback ended the stage before early, so `steps` and `until_step` differ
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
        own_part = self.shares.own_part(checkpoint) if self.shares else checkpoint
        if self.writer:
            best = next(iter(controller.selection.ranked()), None)
            self.writes.submit(self.writer.prepare(self._keeping(), best, is_last=is_last), own_part, wait=wait)
        elif self.shares:
            write = partial(self.shares.write, path=self.context.folder.checkpoint_at(step), keep=False)
            self.writes.submit(write, own_part, wait=wait)
        best_step = controller.best_step()
        if is_last if best_step is None else best_step == step:
            self._answer_probe(step, result_weights(checkpoint))
        if wait:
            self.context.process_group.barrier()  # none leaves before the file is safe
        controller.note_save(began, waited=wait, longest_write=self.writer.longest_write if self.writer else 0)

    def _keeping(self) -> Keeping:
        context, selection = self.context, self.controller.selection
        ranked = [validation.step for validation in selection.ranked(self.controller.span.start)]
        rollbacks = context.start_point.rollbacks
        return Keeping(context.loop.step, ranked, selection.count_to_keep, context.stage.recovery, rollbacks)

    def _answer_probe(self, step: int, weights: Mapping[str, Any]) -> None:
        """For a checkpoint that may be the result. Under fsdp, the model runs only on all processes together."""
        context, recorder = self.context, self.probe
        calls = recorder.calls if recorder else None
        if context.stage.settings.is_sharded:
            calls = context.process_group.from_rank(0, lambda: calls)
        if calls is None:
            return
        with context.process_group.as_single_process():
            answers = answers_to(calls, context.trainer, weights, context.stage.settings.trainer)
        if recorder:
            recorder.save_answers(step, answers)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """At the end, let a write in the background finish."""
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


def _share_writer(context: StateContext) -> "ShareWriter | None":
    strategy = context.stage.settings.trainer.strategy
    if strategy == "ddp" or context.process_group.size == 1:
        return None
    from stagewise.training.state.share_writer import ShareWriter  # slow to import

    return ShareWriter(context.process_group, is_fsdp=strategy == "fsdp")
