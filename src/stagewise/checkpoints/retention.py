"""Retention: which checkpoint of a folder to resume from, and which ones to keep."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stagewise.checkpoints import checksums
from stagewise.checkpoints.checksums import ChecksumTrailer, DamagedCheckpoint
from stagewise.config.schema.sections import Recovery
from stagewise.errors import StagewiseError
from stagewise.plan.rollbacks import Rollback
from stagewise.store import atomic
from stagewise.store.folders import StageFolder

log = logging.getLogger(__name__)

_PATTERN = "step-*.ckpt"


def trailers(folder: Path, pattern: str = _PATTERN) -> dict[Path, ChecksumTrailer]:
    """Return the trailers of the checkpoints that have one, highest step first."""
    found = {}
    for path in sorted(folder.glob(pattern)):
        with suppress(DamagedCheckpoint, FileNotFoundError):
            found[path] = checksums.read_trailer(path)
    return dict(sorted(found.items(), key=lambda item: -item[1].step))


def newest(folder: Path, without: Collection[Path] = ()) -> Path | None:
    """Return the intact checkpoint with the highest step. Damaged ones found first are logged and renamed."""
    with_trailer = trailers(folder)
    damaged: dict[Path, str] = {}
    for path in [*(path for path in sorted(folder.glob(_PATTERN)) if path not in with_trailer), *with_trailer]:
        if path in without:
            continue
        try:
            checksums.verify(path)
        except DamagedCheckpoint as error:
            damaged[path] = str(error)
            continue
        for skipped, reason in damaged.items():
            log.warning("%s Skipping it.", reason)
            atomic.remove(skipped.with_suffix(".damaged"))
            skipped.rename(skipped.with_suffix(".damaged"))
        return path
    if damaged:
        raise StagewiseError(
            "None of this stage's checkpoints is readable:\n  "
            + "\n  ".join(damaged.values())
            + f"\nRestore one from a backup. To start the stage again, remove {folder} or use --forcerun."
        )
    return None


@contextmanager
def replacing_checkpoint(path: Path, *, for_folder: bool) -> Iterator[None]:
    """Context for writing a checkpoint to `path`. If that cannot be atomic, the old one is kept aside until exit."""
    earlier = path.with_suffix(".earlier.ckpt")
    if path.is_dir() or (for_folder and path.exists()):
        atomic.remove(earlier)
        path.rename(earlier)
    yield
    atomic.remove(earlier)


def expendable(found: Mapping[Path, ChecksumTrailer], keep_last: int) -> list[Path]:
    """Return the checkpoints that can be deleted: all but the last `keep_last` and the milestones."""
    by_step = sorted(found, key=lambda path: -found[path].step)
    return [path for path in by_step[keep_last:] if not found[path].keep]


def protect_result(folder: StageFolder) -> None:
    """Hard-link a result under its second name, before Snakemake removes checkpoint.ckpt, maybe its only name."""
    if folder.restore_result_names() or not checksums.has_checksum(folder.checkpoint):
        return
    second_name = folder.result_at(checksums.read_trailer(folder.checkpoint).step)  # its record is lost
    if not second_name.exists():
        atomic.hard_link(folder.checkpoint, second_name)


def saved_steps(folder: Path) -> list[int]:
    """Return the steps of the checkpoints, going by their file names alone."""
    return [int(path.stem.partition("-")[2]) for path in folder.glob("step-" + "[0-9]" * 8 + ".ckpt")]


@dataclass(frozen=True)
class RetentionPolicy:
    """Decides which checkpoints to keep at one step."""

    step: int
    ranked: list[int]  # the steps of the stage's validations, best first
    count: int  # how many of the best checkpoints to keep
    recovery: Recovery | None
    rollbacks: list[Rollback]

    def best(self, until: int) -> list[int]:
        """Return the steps of the best checkpoints as of step `until`."""
        return [step for step in self.ranked if step <= until][: self.count]

    def steps(self, saved: Collection[int], staying: Collection[int]) -> set[int]:
        """Return which of the `saved` steps to keep. The steps in `staying` are always kept."""
        kept = {*staying, *self.best(self.step)}
        if self.recovery is None:
            return kept
        # The next rollback goes back to this step or a later one. Changed settings may redo an earlier rollback.
        reach = self.step - self.recovery.back_steps
        for target in (reach, *(rollback.at for rollback in self.rollbacks)):
            kept.update(sorted(step for step in saved if step <= target)[-1:])
        # the next rollback target, once `reach` passes it
        kept.update(sorted(step for step in saved if step > reach)[:1])
        return kept.union(*(self.best(step) for step in kept))  # resuming from a step needs the best ones as of then
