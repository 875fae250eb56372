"""Marks a stage as inexact, or stops it, when it trains on a GPU without deterministic kernels.

Unless `trainer.deterministic` is set, PyTorch only warns, because the user's code might catch an error and skip the
operation. The backward pass runs in raising mode, because only then is attention deterministic.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from stagewise.errors import StagewiseError
from stagewise.patches import of_lightning
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.training import kernels
from stagewise.training.checks.extra_passes import is_in_extra_pass
from stagewise.training.control.interruptions import RestartRequested
from stagewise.training.parallel.process_group import ProcessGroup

log = logging.getLogger(__name__)


class KernelWatch:
    """Detects non-deterministic kernels on one rank. It tells the launcher, as only rank 0 writes stage.json."""

    def __init__(self, folder: StageFolder, stage: Stage, process_group: ProcessGroup) -> None:
        self.folder = folder
        self.process = os.getpid()
        self.is_first = process_group.rank == 0
        setting, is_on_gpu = stage.settings.trainer.deterministic, process_group.accelerator == "cuda"
        if is_on_gpu and setting is False and self.is_first and not folder.made_from.nondeterministic:
            folder.note(nondeterministic="trainer.deterministic is false")
        self.watches = is_on_gpu and setting is None
        self.is_marked = self.watches and bool(process_group.from_rank(0, lambda: folder.made_from.nondeterministic))
        self.met_in_validation: list[str] | None = None  # None outside of validation

    def install(self, trainer: Trainer) -> None:
        if self.watches:
            self.listen()
            of_lightning.wrap_backward(trainer.precision_plugin, self._run)

    def _run(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            with kernels.in_mode(deterministic=True, warn_only=self.is_marked):
                backward(*args, **kwargs)
        except RuntimeError as error:
            if (operation := kernels.operation_named_in(str(error))) is None:
                raise
            self._mark(operation)  # a step cannot continue after an error
            self.folder.restart_request.touch()
            raise RestartRequested from None

    def listen(self) -> None:
        """Insert self as the first warning filter. Called before each step, as the user's code may silence warnings."""
        filters: Any = warnings.filters
        if self.watches and not (filters and filters[0][1] is self):
            filters[:] = [("ignore", self, UserWarning, None, 0), *(one for one in filters if one[1] is not self)]

    def match(self, message: str) -> bool:
        """Receive a warning's text. Python calls this, as it takes this object for a filter's compiled pattern."""
        operation = kernels.operation_named_in(message)
        if is_in_extra_pass() or os.getpid() != self.process:  # checks and loader workers do not affect training
            return bool(operation)
        if operation and self.met_in_validation is not None:
            self.met_in_validation.append(operation)
        elif operation:
            self._mark(operation)
        return bool(operation)

    @contextmanager
    def validating(self, decides_result: Callable[[], bool]) -> Iterator[None]:
        """Context around a validation. `decides_result` is called at the end, as the validation may change it."""
        met: list[str] = []
        self.met_in_validation = met
        try:
            yield
        finally:
            self.met_in_validation = None
        if met and decides_result():
            self._mark(met[0])

    def _mark(self, operation: str) -> None:
        if self.is_marked:
            return
        self.is_marked, reason = True, f"{operation} has no deterministic kernel"
        atomic.write_text(self.folder.missing_kernel, reason)
        if self.is_first:
            self.folder.note(nondeterministic=reason)
            log.warning("The stage is marked as inexact, as %s: a rerun may round differently.", reason)


@contextmanager
def explaining_missing_kernels(folder: StageFolder, stage: Stage) -> Iterator[None]:
    """Context around training that turns PyTorch's determinism error into a restart or an error with advice."""
    try:
        yield
    except Exception as error:
        if folder.restart_request.exists():  # the error comes from losing the rank that asked for a restart
            raise RestartRequested from None
        operation = kernels.operation_named_in(f"{error}\n{error.__cause__}")
        if operation is None or not stage.settings.trainer.deterministic:
            raise
        raise StagewiseError(
            f"{stage.where('trainer')} asks for deterministic kernels, but {operation} has none. Replace that "
            "operation, or remove trainer.deterministic: the stage then continues, and is marked as inexact."
        ) from error
