"""Reuses a checkpoint of a stage that trained the same steps, but had a different length, later skips or later ramps.

This is how a lengthened stage continues from the shorter one's end, and `base@4000` from base's nearest checkpoint.
"""

import logging
import zlib
from pathlib import Path
from typing import Any

from stagewise.checkpoints import checksums, retention
from stagewise.checkpoints.stage_entry import StageEntry
from stagewise.checkpoints.storage import load_entry
from stagewise.config.ramps import BATCH_SIZE, ramps_of
from stagewise.config.schema.settings import Settings
from stagewise.data.position import DataPosition
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.fingerprints import digest, optimizer_specs
from stagewise.plan.results import WHOLE_LENGTH
from stagewise.plan.rollbacks import RECOVERY, Rollback
from stagewise.plan.shared_steps import has_same_length, ramp_differences, shared_until
from stagewise.plan.stages import Stage
from stagewise.provenance.edits import edits_between
from stagewise.store import atomic
from stagewise.store.folders import CHECKED_STEPS, PROBE, SYNTHETIC_PROBE, StageFolder
from stagewise.store.metrics_table import MetricsTable, stored_table
from stagewise.store.records import has_same_lineage
from stagewise.store.validity import CurrentInputs, StoredVersion
from stagewise.training.control.cadence import StageSpan
from stagewise.training.control.selection import replayed
from stagewise.training.model.shared_module import spans_stage
from stagewise.training.optim.schedules import has_same_rates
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
            and (shared := _shared_by_ramps(stage, entry, step)) >= step
            and not lacks_best(other, stage, entry)
            and (
                not entry.unsaved_attributes
                or step == stage.stops_at
                or (shared > step and other.trace_at(step + 1).exists())
            )
        ):
            log.info("%s trained the same steps up to %d; that result is left unchanged.", other.path, step)
            _link_related_files(other, folder, stage, entry, step)
            if has_same_length(entry.config, stage.settings) or not entry.length_was_read:
                _link_traces(other, folder, range(step + 1, int(min(shared, step + CHECKED_STEPS)) + 1))
            atomic.hard_link_all(path, folder.checkpoint_at(step))
            return folder.checkpoint_at(step), rollbacks
    return None


def _is_within_length(other: StageFolder, stage: Stage, entry: StageEntry, step: int) -> bool:
    """Whether the stage reaches that step, and its length would have changed nothing up to there."""
    is_same = stage.whole_stage in (other.fingerprint, other.made_from.conditions.get(WHOLE_LENGTH, ""))
    has_other_steps = stage.settings.epochs and entry.config.get("ramps", {}).get(
        BATCH_SIZE
    ) != stage.settings.ramps.get(BATCH_SIZE)
    is_same |= has_same_length(entry.config, stage.settings) and not has_other_steps
    if entry.length_was_read and not (is_same or _has_same_schedules(stage, entry, step)):
        return False
    return selection_for(stage, entry, step) is not None


def _has_same_schedules(stage: Stage, entry: StageEntry, step: int) -> bool:
    """Whether only WarmupStableDecay has read the length, and has given the rates that it would give in this stage."""
    settings, config = stage.settings, entry.config
    if not entry.only_schedule_read_length or settings.epochs or config.get("epochs"):
        return False
    if bool(settings.tokens) != bool(config.get("tokens")):
        return False
    if settings.tokens and entry.own_tokens:
        lengths, done = [settings.tokens, config["tokens"]], entry.own_tokens[0]
    else:
        ends = [
            StageSpan.of(one, entry.start, DataPosition(**entry.start_place)).end
            for one in (settings, Settings.model_validate(config))
        ]
        lengths, done = [(end or 0) - entry.start for end in ends], step - entry.start
    specs = [scope["scheduler"] for scope in optimizer_specs(settings).values() if scope["scheduler"]]
    return all(spec["frequency"] == 1 and has_same_rates(spec, lengths, done) for spec in specs if spans_stage(spec))


def selection_for(stage: Stage, entry: StageEntry, step: int) -> dict[str, Any] | None:
    """Return the state that the stage's monitors have at the checkpoint's step, or None if it does not get there."""
    settings, position = stage.settings, DataPosition(**entry.place)
    span = StageSpan.of(settings, entry.start, DataPosition(**entry.start_place))
    is_same = has_same_length(entry.config, settings)
    if is_same and digest(entry.config.get("monitors", [])) == digest(settings.monitors):
        return entry.selection
    if span.end is not None:
        return replayed(entry.selection, settings, entry.start, step, span.end)
    if is_same:
        return replayed(entry.selection, settings, entry.start, step, entry.selection.get("first_end"))
    if span.tokens:
        if entry.own_tokens is None or entry.own_tokens[0] >= span.tokens:
            return None
        span = span.with_tokens(step, entry.own_tokens[1])
    elif not span.includes(step, position, _last_batch_size(entry, step)):
        return None
    return replayed(entry.selection, settings, entry.start, step, step if span.is_over(step, position) else None)


def _last_batch_size(entry: StageEntry, step: int) -> int:
    ramp = ramps_of(entry.config.get("ramps", {})).get(BATCH_SIZE)
    return int(ramp.at(step - 1)) if ramp else entry.batch_size


def _shared_by_ramps(stage: Stage, entry: StageEntry, step: int) -> float:
    """Return the last step that the two stages' ramps have in common, as far as the checkpoint at `step` shows."""
    differences = ramp_differences(entry.config.get("ramps", {}), entry.held, stage.settings, entry.start)
    if differences.get(BATCH_SIZE) == step:  # the next batch size has decided whether the last step ended an epoch
        ramp, position = ramps_of(stage.settings.ramps).get(BATCH_SIZE), DataPosition(**entry.place)
        size = ramp.at(step) if ramp else entry.batch_size
        if position.left is not None and (position.left >= size) != (position.step > 0):
            return step - 1
    return shared_until(differences)


def _link_traces(other: StageFolder, folder: StageFolder, steps: range) -> None:
    for step in steps:
        if other.trace_at(step).exists():
            atomic.hard_link(other.trace_at(step), folder.trace_at(step))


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
    if entry.length_was_read or stage.settings.selects:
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
    for name in (PROBE, SYNTHETIC_PROBE):  # there may be no step left in which to record the probe's inputs
        if (other.path / name).exists():
            atomic.hard_link(other.path / name, folder.path / name)
    folder.probe_at(step).parent.mkdir(exist_ok=True)
    if other.probe_at(step).exists():
        atomic.hard_link(other.probe_at(step), folder.probe_at(step))
    own_rows = zlib.decompress(entry.curves[-1].numpy().tobytes()) if entry.curves else stored_table(other.metrics)
    MetricsTable(folder.metrics).start_with([own_rows], step)
    if other.frozen_weights.exists():
        atomic.hard_link(other.frozen_weights, folder.frozen_weights)
    if (best := _best_step(stage, entry)) is not None and best != step:
        atomic.hard_link_all(other.checkpoint_at(best), folder.checkpoint_at(best))


def _checkpoints_of(folder: StageFolder) -> dict[Path, checksums.ChecksumTrailer]:
    return {**retention.trailers(folder.path, folder.checkpoint.name), **retention.trailers(folder.checkpoints)}


def _trained_alike(other: StageFolder, folder: StageFolder, stage: Stage) -> bool:
    """Whether the other folder's stage differed only in length or ramps: same settings, parent, files and code."""
    try:
        record = other.record()
    except StagewiseError:  # a damaged or newer folder of an unrelated stage must not stop this one
        return False
    if not has_same_lineage(record, stage) or record.made_from.results != folder.made_from.results:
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
