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
    """The checkpoints that end with a seal, by the step that it records: the highest first."""
    found = {}
    for path in sorted(folder.glob(pattern)):
        with suppress(DamagedCheckpoint, FileNotFoundError):
            found[path] = checksums.read_trailer(path)
    return dict(sorted(found.items(), key=lambda item: -item[1].step))


def newest(folder: Path, without: Collection[Path] = ()) -> Path | None:
    """The highest step that is whole. Damaged files on the way are named, and renamed to *.damaged."""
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
        for passed_over, reason in damaged.items():
            log.warning("%s Passing over it.", reason)
            atomic.remove(passed_over.with_suffix(".damaged"))
            passed_over.rename(passed_over.with_suffix(".damaged"))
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
    """Around putting a checkpoint at `path`. Only a file replaces a file at once; any other stays valid beside it."""
    earlier = path.with_suffix(".earlier.ckpt")
    if path.is_dir() or (for_folder and path.exists()):
        atomic.remove(earlier)
        path.rename(earlier)
    yield
    atomic.remove(earlier)


def expendable(found: Mapping[Path, ChecksumTrailer], keep_last: int) -> list[Path]:
    """All but the last few and the milestones."""
    by_step = sorted(found, key=lambda path: -found[path].step)
    return [path for path in by_step[keep_last:] if not found[path].keep]


def protect_result(folder: StageFolder) -> None:
    """Give a result its second name before Snakemake removes checkpoint.ckpt, which may be the only one left."""
    if folder.restore_result_names() or not checksums.has_checksum(folder.checkpoint):
        return
    second_name = folder.result_at(checksums.read_trailer(folder.checkpoint).step)  # its record is lost
    if not second_name.exists():
        atomic.hard_link(folder.checkpoint, second_name)


def saved_steps(folder: Path) -> list[int]:
    """By the names of the checkpoints alone."""
    return [int(path.stem.partition("-")[2]) for path in folder.glob("step-" + "[0-9]" * 8 + ".ckpt")]


@dataclass(frozen=True)
class RetentionPolicy:
    """As it stands at one step."""

    step: int
    ranked: list[int]  # the steps of the stage's validations, the best first
    count: int  # of best checkpoints to keep
    recovery: Recovery | None
    rollbacks: list[Rollback]

    def best(self, until: int) -> list[int]:
        """The steps of those that were the best at the step `until`."""
        return [step for step in self.ranked if step <= until][: self.count]

    def steps(self, saved: Collection[int], staying: Collection[int]) -> set[int]:
        """Of the `saved` steps, those to keep. `staying` are kept anyway."""
        kept = {*staying, *self.best(self.step)}
        if self.recovery is None:
            return kept
        # The next rollback goes back to this step or a later one. Other settings may replace an earlier rollback.
        reach = self.step - self.recovery.back_steps
        for target in (reach, *(rollback.at for rollback in self.rollbacks)):
            kept.update(sorted(step for step in saved if step <= target)[-1:])
        kept.update(sorted(step for step in saved if step > reach)[:1])  # which will take that one's place
        return kept.union(*(self.best(step) for step in kept))  # a stage that goes on from one needs its best ones
