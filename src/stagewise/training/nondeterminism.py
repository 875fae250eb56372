"""A stage that trains on a GPU without deterministic kernels is marked as inexact, or stops."""

from collections.abc import Iterator
from contextlib import contextmanager

from stagewise.errors import StagewiseError
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.training import kernels
from stagewise.training.control.stop_request import StartsAgain
from stagewise.training.parallel.process_group import ProcessGroup


@contextmanager
def recording_nondeterminism(folder: StageFolder, stage: Stage, process_group: ProcessGroup) -> Iterator[None]:
    """Around training. No step can go on after an error, so the launcher starts all processes again."""
    setting, is_on_gpu = stage.settings.trainer.deterministic, process_group.accelerator == "cuda"
    if is_on_gpu and setting is False and process_group.rank == 0 and not folder.made_from.nondeterministic:
        folder.note(nondeterministic="trainer.deterministic is false")
    try:
        yield
    except RuntimeError as error:
        if (operation := kernels.operation_without_kernel(error)) is None:
            raise
        if setting:
            raise StagewiseError(
                f"{stage.where('trainer', 'deterministic')} is true, but {operation} has no deterministic kernel. "
                "Replace that operation, or remove the key: the stage then goes on, and is marked as inexact."
            ) from error
        if not is_on_gpu or folder.made_from.nondeterministic:  # the user's own code has asked PyTorch to raise
            raise
        atomic.write_text(folder.missing_kernel, f"{operation} has no deterministic kernel")
        raise StartsAgain from None
