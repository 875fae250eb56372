"""The checks that run during a stage's training, as the runner calls them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stagewise.errors import some_of
from stagewise.training.checks.division_check import DivisionCheck
from stagewise.training.checks.probe import ProbeRecorder
from stagewise.training.checks.resume_check import ResumeCheck
from stagewise.training.checks.validation_check import ValidationCheck
from stagewise.training.state.training_state import TrainingState

log = logging.getLogger(__name__)


class StageChecks:
    """All processes call these methods, in this order within a step."""

    def __init__(self, state: TrainingState) -> None:
        self.context = context = state.context
        self.dependence = state.dependence
        self.resume = ResumeCheck(context)
        self.division = DivisionCheck(context, state.dependence)
        self.validation = ValidationCheck(context)
        self.probe = ProbeRecorder(context)
        self.is_steered_by_validation = False
        self.is_first_micro_batch = True
        self.is_last = self.traces = self.watches = self.checks_validation = False  # for the current step

    def before_step(self, *, validates: bool, is_last: bool) -> None:
        self.is_last = is_last
        self.traces = self.resume.traces_next_step
        self.watches = self.division.watches_next_step(is_last=is_last)
        self.checks_validation = validates and not self.is_steered_by_validation

    @property
    def checks_step(self) -> bool:
        return self.traces or self.watches or self.checks_validation or self.probe.needs_inputs

    @contextmanager
    def around_micro_batch(self, batch: Any, *, ends_step: bool) -> Iterator[None]:
        with ExitStack() as checks:
            if self.watches and ends_step:
                checks.enter_context(self.division.watching(batch, is_last=self.is_last))
            elif self.watches and self.is_first_micro_batch:
                checks.enter_context(self.division.watching_state())
            self.is_first_micro_batch = False
            if self.checks_validation and ends_step:
                checks.enter_context(self.validation.around_step())
            if self.traces:
                checks.enter_context(self.resume.tracing())
            if self.probe.needs_inputs:
                checks.enter_context(self.probe.recording(batch))
            yield
        if self.traces and ends_step:
            self.resume.end_step()

    @contextmanager
    def around_validation(self) -> Iterator[None]:
        if not self.checks_validation:
            yield
            return
        remaining: list[str] = []
        with self.validation.around_validation(remaining):
            yield
        if remaining and not self.dependence.on_validation:
            self.dependence.on_validation = True
            log.info(
                "The result depends on the validation's settings, as a validation may change %s.", some_of(remaining, 3)
            )
