"""Checks a resume: its first steps must match those that the previous attempt trained after the same save."""

import functools
import logging
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stagewise import secret_values
from stagewise.checkpoints import retention
from stagewise.errors import InexactResume, StagewiseError, some_of
from stagewise.plan.stages import Stage
from stagewise.provenance.packages import imported_packages
from stagewise.store import atomic
from stagewise.store.folders import CHECKED_STEPS, StageFolder
from stagewise.training.checks.mentions import Mentions
from stagewise.training.checks.traces import StepTrace, Tracer, first_difference
from stagewise.training.lightning.internals import overridden_anywhere, with_callback
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.attempt_context import AttemptContext

log = logging.getLogger(__name__)

_ROUNDING = 0.05  # relative tolerance for the first loss on different hardware; 16 bits need this much
_AFFECT_RANDOM_NUMBERS = ("device", "gpu", "micro_batch_size", "compile", "torch")


class SavedStep(BaseModel):
    """A step that followed a save, as the file in the stage's checks/ holds it."""

    position: tuple[int, int]  # the epoch and the step in it; a skip or rollback changes it
    conditions: dict[str, Any]
    packages: dict[str, str]
    ranks: list[StepTrace]


def _read(folder: StageFolder, step: int) -> SavedStep | None:
    with suppress(OSError, ValueError):
        return SavedStep.model_validate_json(folder.trace_at(step).read_bytes())
    return None


@functools.cache
def _processor() -> str:
    """Return the CPU model. Libraries choose their kernels by it, and those round differently."""
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        return next(line for line in file if "model name" in line).partition(":")[2].strip()
    return platform.machine()


class ResumeCheck:
    """Traces the steps that follow each save, and compares those that follow a resume. All processes call this."""

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.tracer = Tracer(thorough=False)
        self.traces_until = -1  # the last step to trace
        self.expected: dict[int, SavedStep] = {}
        self.resumed_at = context.start_point.step
        self.is_checked = False
        self.is_deterministic = True
        self.unsaved: list[str] = []
        self.iterators: dict[str, str] = {}  # their positions in the checkpoint
        self.moved_iterators: list[str] = []
        self.packages: dict[str, str] = {}

    def begin(self, *, is_edited: bool) -> None:
        """Load the expected traces, before the state is restored. A stage that `is_edited` may legitimately differ."""
        context, start = self.context, self.context.start_point
        is_excused = context.process_group.from_rank(0, lambda: is_edited or bool(context.folder.made_from.inexact))
        is_checked = start.is_resume and not is_excused
        self.is_checked = is_checked
        self.is_deterministic = not context.process_group.from_rank(
            0, lambda: context.folder.made_from.nondeterministic
        )
        self.iterators = start.saved.processes[0].iterators if is_checked else {}
        self.unsaved = start.saved.unsaved_attributes if is_checked else []
        self.expected = context.process_group.from_rank(0, lambda: self._take_expected(is_checked=is_checked))
        self.traces_until = max(self.expected, default=-1)

    def after_restoring(self, iterator_positions: Callable[[], Mapping[str, str]]) -> None:
        if not self.is_checked or self._has_no_step_left():
            return
        now = iterator_positions() if self.iterators else {}
        moved = [name for name, position in self.iterators.items() if now.get(name) != position]
        self.moved_iterators = self.context.process_group.from_rank(0, lambda: moved)
        if not self.expected:
            self._cannot_compare("no step was trained after this checkpoint to compare with")
            self._refuse_later_differences()

    def _refuse_later_differences(self) -> None:
        """Raise if state is known to be lost, and may only matter later, such as at an epoch's end."""
        trainer = self.context.trainer
        if self.unsaved and not overridden_anywhere(trainer, "on_load_checkpoint"):
            mentions, changed = Mentions(trainer), [name for name in self.unsaved if name not in self.iterators]
            if lost := [name for name in changed if mentions.at_epochs(name.rpartition(".")[2])]:
                raise InexactResume(
                    f"The resume from step {self.resumed_at} lacks {some_of(lost, 4)}, which an epoch's hook uses and "
                    "no checkpoint can hold. Keep such state in numbers or tensors, or save it in on_save_checkpoint."
                )
        if self.moved_iterators:
            raise InexactResume(
                f"The resume from step {self.resumed_at} starts the iterator {some_of(self.moved_iterators, 4)} "
                "again, as no checkpoint can hold its position. Keep such state in numbers or tensors."
            )

    def _has_no_step_left(self) -> bool:
        context = self.context
        is_over = context.start_point.span().is_over(self.resumed_at, context.loop.position)
        return is_over or self.resumed_at == context.stage.stops_at

    def _take_expected(self, *, is_checked: bool) -> dict[int, SavedStep]:
        """Return the traces to compare with. Remove those of other later steps, as this attempt may diverge."""
        folder, expected = self.context.folder, {}
        for step in range(self.resumed_at + 1, self.resumed_at + CHECKED_STEPS + 1):
            if not is_checked or (saved := _read(folder, step)) is None:
                break
            expected[step] = saved
        for step in folder.traced_steps():
            if step > self.resumed_at and step not in expected:
                folder.trace_at(step).unlink(missing_ok=True)
        return expected

    def note_save(self) -> None:
        self.traces_until = self.context.loop.step + CHECKED_STEPS

    @property
    def traces_next_step(self) -> bool:
        return self.context.loop.step < self.traces_until

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with with_callback(self.context.trainer, self.tracer, first=False):
            yield

    def end_step(self) -> None:
        """Finish tracing a step, after its update. Raise InexactResume if it differs from the previous attempt."""
        context, step = self.context, self.context.loop.step + 1
        shared = context.process_group.gather((self.tracer.take(), _processor()))
        if not self.packages:
            self.packages = context.process_group.from_rank(0, imported_packages)
        found = SavedStep(
            position=(context.loop.position.epoch, context.loop.position.step),
            conditions={**self._conditions(), "processors": [processor for _, processor in shared]},
            packages=self.packages,
            ranks=[trace for trace, _ in shared],
        )
        if expected := self.expected.pop(step, None):
            self._compare(expected, found, step)
            self._refuse_later_differences()
        if context.process_group.rank == 0:
            self._write(found, step)

    def _conditions(self) -> dict[str, Any]:
        context, trainer = self.context, self.context.stage.settings.trainer
        how = trainer.model_dump(mode="json", include={"strategy", "recompute", "shard"})
        return {**context.conditions(), **how, "gradient_sum": context.gradient_sum}

    def _compare(self, expected: SavedStep, found: SavedStep, step: int) -> None:
        changed = [name for name, value in found.conditions.items() if expected.conditions.get(name) != value]
        upgraded = [name for name, version in expected.packages.items() if found.packages.get(name, version) != version]
        is_exact = self.is_deterministic and not (changed or upgraded) and expected.position == found.position
        if not is_exact:  # the next step starts from slightly different weights
            self._forget_expected()
        if expected.position != found.position:
            return
        if other := [*(name for name in changed if name in _AFFECT_RANDOM_NUMBERS), *upgraded]:
            self._cannot_compare(f"these have changed: {some_of(other, 4)}")
            return
        difference = first_difference([expected.ranks], [found.ranks], None if is_exact else _ROUNDING, by_effect=True)
        if difference:
            raise InexactResume(
                f"The resume from step {self.resumed_at} does not match the previous attempt. At step {step}, the "
                f"first difference is in {difference.arose_in}: {difference.detail}. {self._cause()}"
            )

    def _forget_expected(self) -> None:
        for step in self.expected if self.context.process_group.rank == 0 else ():
            self.context.folder.trace_at(step).unlink(missing_ok=True)
        self.expected = {}

    def _cause(self) -> str:
        if self.unsaved:
            return f"No checkpoint can hold {some_of(self.unsaved, 4)}. Keep such state in numbers or tensors."
        return (
            "The code depends on something that no checkpoint holds, such as the clock, a generator without a seed, "
            "state within a library, or a sampler that is changed within an epoch. Save that in on_save_checkpoint, "
            "draw from the global generators, and change a sampler only between epochs."
        )

    def _cannot_compare(self, reason: str) -> None:
        if self.unsaved and not overridden_anywhere(self.context.trainer, "on_load_checkpoint"):  # which may restore it
            raise InexactResume(
                f"The resume from step {self.resumed_at} cannot be compared, as {reason}. {self._cause()}"
            )
        if self.context.process_group.rank == 0:
            folder = self.context.folder
            folder.note(unchecked_resumes=sorted({*folder.made_from.unchecked_resumes, self.resumed_at}))
            log.info("This resume is not checked, as %s.", reason)

    def _write(self, found: SavedStep, step: int) -> None:
        """Write the step's trace, and remove traces whose checkpoint is gone."""
        folder = self.context.folder
        saves = retention.saved_steps(folder.checkpoints)
        for old in folder.traced_steps():
            is_past = old < max(saves, default=0)  # a later save may still be being written
            if is_past and not any(0 < old - saved <= CHECKED_STEPS for saved in saves):
                folder.trace_at(old).unlink(missing_ok=True)
        folder.trace_at(step).parent.mkdir(exist_ok=True)
        atomic.write_text(folder.trace_at(step), found.model_dump_json())


@contextmanager
def offering_keep(folder: StageFolder, stage: Stage, process_group: ProcessGroup) -> Iterator[None]:
    """Context that records an inexact resume, so that `stagewise keep` can let it continue."""
    if process_group.rank == 0 and folder.made_from.failed_resume:
        folder.note(failed_resume=None)
    try:
        yield
    except InexactResume as error:
        if process_group.rank == 0:
            folder.note(failed_resume=secret_values.hide(str(error)))
        raise StagewiseError(
            f"{error} To continue anyway, with a result that is marked as inexact: stagewise keep {stage.name}"
        ) from None
