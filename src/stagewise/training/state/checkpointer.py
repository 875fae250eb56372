"""Takes a stage's checkpoints on all processes, and makes one of them its result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from stagewise.checkpoints.state_dicts import result_weights
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.training.control.controller import Controller
from stagewise.training.logs.metrics_logger import MetricsWriter
from stagewise.training.model.probe import ProbeRecorder
from stagewise.training.state.adoption import refuse_step_beyond
from stagewise.training.state.checkpoint_writer import CheckpointWriter
from stagewise.training.state.training_state import TrainingState

log = logging.getLogger(__name__)


class Checkpointer:
    """Every process calls these methods. Only the first one has a writer and a probe."""

    def __init__(self, state: TrainingState, controller: Controller, metrics: MetricsWriter | None) -> None:
        self.state = state
        self.context = state.context
        self.controller = controller
        self.writer: CheckpointWriter | None = None
        self.probe: ProbeRecorder | None = None
        if metrics is not None:
            folder, stage = self.context.folder, self.context.stage
            self.writer = CheckpointWriter(folder, stage, metrics)
            self.probe = ProbeRecorder(folder.path, self.context.trainer, stage.settings.trainer)

    def note_first_weights(self) -> None:
        if self.writer:
            self.writer.note_first_weights(self.context.module)

    def begin(self, *, steered_by_validation: bool) -> None:
        """Record what this attempt runs with, and what its result will depend on."""
        if self.writer is None:
            return
        stage, start_point = self.context.stage, self.context.start_point
        refuse_changed_files(stage)  # again, now that code and data have been read
        best = self.controller.best_step()
        if best is not None and (problem := self.writer.problem_with_best(best)):
            log.warning("Unless a later step is better, this stage cannot finish. %s", problem)
        aspects = []
        if steered_by_validation:
            aspects.append("validation")
        if stage.start not in (None, start_point.stage_start):
            aspects.append("length")  # a callback ended the stage before early, so `steps` and `until_step` differ
        self.writer.begin(self.context.loop.step, aspects, start_point.is_resume)

    def raise_failed_write(self) -> None:
        if self.writer:
            self.writer.settle(wait=False)

    def save(self, *, wait: bool, is_last: bool = False) -> None:
        """Without `wait`, this returns once the state is copied, and the file is written in the background."""
        controller, step = self.controller, self.context.loop.step
        began = controller.clock()
        checkpoint = self.state.checkpoint()
        if self.writer:
            best = next(iter(controller.selection.ranked()), None)
            self.writer.save(checkpoint, controller.steps_to_keep(), best, wait=wait)
        best_step = controller.best_step()
        may_be_result = is_last if best_step is None else best_step == step
        if self.probe and may_be_result:
            with self.context.process_group.as_single_process():
                self.probe.answer(step, result_weights(checkpoint))
        if wait:
            self.context.process_group.barrier()  # none leaves before the file is safe
        controller.note_save(began, waited=wait, longest_write=self.writer.longest_write if self.writer else 0)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """At the end, let a write in the background finish."""
        try:
            yield
        finally:
            if self.writer:
                self.writer.close()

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
