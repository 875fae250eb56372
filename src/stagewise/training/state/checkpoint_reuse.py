"""Reuses a checkpoint of a stage that trained the same steps, but had a different length or later skips.

This is how a lengthened stage continues from the shorter one's end, and `base@4000` from base's nearest checkpoint.
"""

import logging
import zlib
from pathlib import Path

from stagewise.checkpoints import checksums, retention
from stagewise.checkpoints.stage_entry import StageEntry
from stagewise.checkpoints.storage import load_entry
from stagewise.config.schema.schema_errors import keys_of
from stagewise.config.schema.settings import Length
from stagewise.data.position import DataPosition
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.results import WHOLE_LENGTH
from stagewise.plan.rollbacks import RECOVERY, Rollback
from stagewise.plan.stages import Stage
from stagewise.provenance.edits import edits_between
from stagewise.store import atomic
from stagewise.store.folders import PROBE, StageFolder
from stagewise.store.metrics_table import MetricsTable, stored_table
from stagewise.store.validity import CurrentInputs, StoredVersion
from stagewise.training.control.cadence import StageSpan
from stagewise.training.state.rollback_history import rollbacks_through
from stagewise.training.state.step_provenance import spans_of_whole_stage

log = logging.getLogger(__name__)

_LONGEST_SECONDS = 1e9  # caps the estimate for steps whose time is unknown


def reuse_checkpoint(folder: StageFolder, stage: Stage, known: list[Rollback]) -> tuple[Path, list[Rollback]] | None:
    """Link the latest reusable checkpoint into the folder. Return its path, and `known` extended by its rollbacks."""
    candidates = [
        (trailer.step, path, other)
        for other in folder.store.all_folders()
        if other != folder and _trained_alike(other, folder, stage)
        for path, trailer in _checkpoints_of(other).items()
        if stage.stops_at is None or trailer.step <= stage.stops_at
    ]
    for step, path, other in sorted(candidates, key=lambda candidate: -candidate[0]):
        try:
            checksums.verify(path)
            entry = load_entry(path)
        except (checksums.DamagedCheckpoint, FileNotFoundError):
            continue
        rollbacks = rollbacks_through(entry, step, stage, known)
        if (
            rollbacks is not None
            and _is_within_length(other, stage, entry, step)
            and not lacks_best(other, stage, entry)
            and (not entry.unsaved_attributes or step == stage.stops_at or other.trace_at(step + 1).exists())
        ):
            log.info("%s trained the same steps up to %d; that result is left unchanged.", other.path, step)
            _link_related_files(other, folder, stage, entry, step)
            atomic.hard_link_all(path, folder.checkpoint_at(step))
            return folder.checkpoint_at(step), rollbacks
    return None


def _is_within_length(other: StageFolder, stage: Stage, entry: StageEntry, step: int) -> bool:
    span = StageSpan.of(stage.settings, entry.start, DataPosition(**entry.start_place))
    has_same_length = stage.whole_stage in (other.fingerprint, other.made_from.conditions.get(WHOLE_LENGTH, ""))
    has_same_length |= all(entry.config.get(key) == getattr(stage.settings, key) for key in keys_of(Length))
    span = span.extended(entry.selection.get("extended_to"))
    return (has_same_length or not entry.length_was_read) and span.includes(step, DataPosition(**entry.place))


def _best_step(stage: Stage, entry: StageEntry) -> int | None:
    """Return the best step so far under `select: best`, or None."""
    if stage.settings.select != "best" or stage.stops_at is not None:
        return None
    own = [found for found in entry.selection["validations"] if found["step"] > entry.start]
    return max(own, key=lambda found: found["score"])["step"] if own else None


def lacks_best(folder: StageFolder, stage: Stage, entry: StageEntry) -> bool:
    best = _best_step(stage, entry)
    return best is not None and not folder.checkpoint_at(best).exists()


def _link_related_files(other: StageFolder, folder: StageFolder, stage: Stage, entry: StageEntry, step: int) -> None:
    if entry.length_was_read:
        rely_on_length(folder, stage)
    folder.update(revision=other.record().revision)
    source, fraction = StoredVersion.in_folder(other), step / max(1, other.record().reached or other.record().step or 0)
    seconds = min(source.seconds() * min(1, fraction), _LONGEST_SECONDS) if step else 0
    nondeterministic = other.made_from.nondeterministic or folder.made_from.nondeterministic
    folder.note(
        spans=other.made_from.spans_until(step),
        seconds=seconds,
        inexact=other.made_from.inexact,
        nondeterministic=nondeterministic,
    )
    if not stage.whole_stage:  # the other result may be valid only because of `stagewise keep`
        CurrentInputs.of_job(folder.store, stage).keep(StoredVersion.in_folder(folder), stage.comparison)
    if (other.path / PROBE).exists():  # there may be no step left in which to record the probe's inputs
        atomic.hard_link(other.path / PROBE, folder.path / PROBE)
    folder.probe_at(step).parent.mkdir(exist_ok=True)
    if other.probe_at(step).exists():
        atomic.hard_link(other.probe_at(step), folder.probe_at(step))
    for traced in other.traced_steps():
        if traced > step:
            atomic.hard_link(other.trace_at(traced), folder.trace_at(traced))
    own_rows = zlib.decompress(entry.curves[-1].numpy().tobytes()) if entry.curves else stored_table(other.metrics)
    MetricsTable(folder.metrics).start_with([own_rows], step)
    if other.frozen_weights.exists():
        atomic.hard_link(other.frozen_weights, folder.frozen_weights)
    if (best := _best_step(stage, entry)) is not None and best != step:
        atomic.hard_link_all(other.checkpoint_at(best), folder.checkpoint_at(best))


def _checkpoints_of(folder: StageFolder) -> dict[Path, checksums.ChecksumTrailer]:
    return {**retention.trailers(folder.path, folder.checkpoint.name), **retention.trailers(folder.checkpoints)}


def _trained_alike(other: StageFolder, folder: StageFolder, stage: Stage) -> bool:
    """Whether the other folder's stage differed only in length: same settings, parent, files and code."""
    try:
        record = other.record()
    except StagewiseError:  # a damaged or newer folder of an unrelated stage must not stop this one
        return False
    if record.lineage != stage.lineage or record.made_from.results != folder.made_from.results:
        return False
    if other.fingerprint == stage.whole_stage:  # its checkpoints are the requested ones, even if the code has changed
        return True
    recorded = record.made_from.conditions
    certain = {name: value for name, value in recorded.items() if name not in (WHOLE_LENGTH, RECOVERY)}
    return (
        not folder.record().forced
        and recorded.get("validation") in (None, stage.conditions["validation"])
        and not stage.conflicts_with(certain)
        and record.hash_seed in (None, folder.record().hash_seed)
        and _has_same_inputs(other, folder, stage)
    )


def _has_same_inputs(other: StageFolder, folder: StageFolder, stage: Stage) -> bool:
    """Whether `other` used the current code and data; for a step like `base@4000`, those that base used until then."""
    current = CurrentInputs.of_job(folder.store, stage)
    wanted = spans_of_whole_stage(folder, stage)
    if not wanted:
        return not current.outdating(StoredVersion.in_folder(other), stage.comparison)
    spans = other.made_from.spans_until(stage.stops_at or 0)
    edited_at = [[span.from_step for span in listed if span.kept] for listed in (spans, wanted)]
    return edited_at[0] == edited_at[1] and not (spans and edits_between(spans[-1], wanted[-1], current.read_archive))


def rely_on_length(folder: StageFolder, stage: Stage) -> None:
    """Record that a step like `base@4000` depends on base's length. Call this before saving such a state."""
    if stage.whole_stage and WHOLE_LENGTH not in folder.made_from.conditions:
        folder.depend_on({WHOLE_LENGTH: stage.whole_stage})


def refuse_step_beyond(stage: Stage, reached: int | None) -> None:
    """Raise if a step like `base@4000` is beyond `reached`, its stage's end. Debug mode uses the end instead."""
    if stage.stops_at is not None and reached is not None and reached < stage.stops_at and not stage.settings.debug:
        raise ConfigError(
            f"{stage.where('stops_at')} needs {stage.name}, but that stage has ended at step {reached}. "
            "Steps count from the start of the run. Name an earlier step, or the stage that contains this step."
        )
