"""Finds what a stage starts from: its own checkpoint, a shorter stage's, its parent's, an external one, or nothing."""

import functools
import logging
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from stagewise import secret_values
from stagewise.checkpoints import checksums, retention
from stagewise.checkpoints.codec import decode
from stagewise.checkpoints.stage_entry import ENTRY_KEY, StageEntry
from stagewise.checkpoints.storage import load_checkpoint, load_entry
from stagewise.config.schema.consistency import skip_problem
from stagewise.config.schema.settings import Settings
from stagewise.config.untracked import with_untracked_values
from stagewise.data.past_data import with_past
from stagewise.data.position import DataPosition
from stagewise.data.tabular.tables import TableLayout
from stagewise.errors import ConfigError, StagewiseError
from stagewise.plan.fingerprints import data_identity, digest
from stagewise.plan.rollbacks import Rollback
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder, Store
from stagewise.store.metrics_table import MetricsTable, hidden_copy
from stagewise.store.migrations.stored_secrets import with_references
from stagewise.training.control.cadence import StageSpan
from stagewise.training.logs.metrics_logger import Curves
from stagewise.training.optim.external_checkpoints import step_and_epoch
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.checkpoint_reuse import lacks_best, refuse_step_beyond, reuse_checkpoint, selection_for
from stagewise.training.state.rollback_history import rollbacks_through, take_history_of_whole_stage
from stagewise.weights.formats.weight_entries import raw_entry
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)

_STEPS_WORTH_ASKING_FOR = 1000


@dataclass(frozen=True)
class Choice:
    """The checkpoint to start from, whether this stage wrote it, and the stage's rollbacks so far."""

    path: Path | None  # of a verified checkpoint
    is_own: bool = False
    rollbacks: list[Rollback] = field(default_factory=list)


def choose(folder: StageFolder, stage: Stage) -> Choice:
    if stage.whole_stage:
        refuse_step_beyond(stage, folder.store.folder(stage.whole_stage).record().reached)
        if stage.settings.recovery:
            take_history_of_whole_stage(folder, stage)
    known = folder.record().rollbacks
    own, abandoned = _newest_own(folder, stage, known)
    if own is None:
        own = reuse_checkpoint(folder, stage, known)
    if own is None and abandoned and known:
        _refuse_costly_restart(folder, stage, known[-1], abandoned[-1])
    for path in abandoned:
        if own is None or path != own[0]:
            atomic.remove(path)
    if own:
        return Choice(own[0], is_own=True, rollbacks=own[1])
    return Choice(_inherited_checkpoint(folder, stage), rollbacks=known)


def _newest_own(
    folder: StageFolder, stage: Stage, known: list[Rollback]
) -> tuple[tuple[Path, list[Rollback]] | None, list[Path]]:
    """Return the newest checkpoint that matches the stage's rollbacks, with those; and all later ones, newest first."""
    abandoned: list[Path] = []
    while path := retention.newest(folder.checkpoints, without=abandoned):
        if stage.settings.recovery is None:
            return (path, []), []
        entry = load_entry(path)
        rollbacks = rollbacks_through(entry, checksums.read_trailer(path).step, stage, known)
        if rollbacks is not None and not (abandoned and lacks_best(folder, stage, entry)):
            return (path, rollbacks), abandoned
        abandoned.append(path)
    return None, abandoned


def _refuse_costly_restart(folder: StageFolder, stage: Stage, rollback: Rollback, earliest: Path) -> None:
    """Raise rather than retrain from the start, which can happen if old checkpoints were not kept for `recovery`."""
    assert stage.settings.recovery
    entry, step = load_entry(earliest), checksums.read_trailer(earliest).step
    kept_for = entry.config.get("recovery", {}).get("back_steps", 0)
    if kept_for < stage.settings.recovery.back_steps and rollback.at - entry.start > _STEPS_WORTH_ASKING_FOR:
        raise StagewiseError(
            f"The stage must roll back to step {rollback.at}, as {rollback.cause}. But its earliest checkpoint is at "
            f"step {step}. Lower {stage.where('recovery', 'back_steps')} to {max(0, rollback.step - 1 - step)}; "
            f"or, to train it from its start, remove {folder.checkpoints}."
        )


def _inherited_checkpoint(folder: StageFolder, stage: Stage) -> Path | None:
    """Return the checkpoint that `continue` names if a stage wrote it, or else the parent's."""
    if stage.settings.continues:
        continued = open_input(folder.store, stage, stage.settings.continues)
        if raw_entry(continued):
            checksums.verify(continued.path)
            return continued.path
    return checksums.verified_result(folder.store.folder(stage.parent)) if stage.parent else None


@dataclass
class StartPoint:
    """Where this attempt begins, and the checkpoint that it takes its state from."""

    # "resume" is the stage's own checkpoint. "full", "weights" and "none" are a hand-off from the stage before, and
    # "foreign" is a `continue` from a checkpoint that no stage has written.
    kind: Literal["fresh", "resume", "full", "weights", "none", "foreign"]
    settings: Settings  # with the values that are fingerprinted
    step: int
    position: DataPosition
    stage_start: int  # the step at which the stage's first attempt began
    stage_start_position: DataPosition
    checkpoint: dict[str, Any] = field(default_factory=dict)
    entry: StageEntry | None = None
    rollbacks: list[Rollback] = field(default_factory=list)  # including rollbacks to later steps
    path: Path | None = None  # of the checkpoint
    own_tokens: int = 0  # that the stage has trained on

    @property
    def saved(self) -> StageEntry:
        """The checkpoint's entry. The kinds "fresh" and "foreign" have none."""
        assert self.entry is not None
        return self.entry

    @property
    def is_resume(self) -> bool:
        return self.kind == "resume"

    @property
    def keeps_data(self) -> bool:
        """Whether the stage continues with the same data as its checkpoint."""
        return self.kind in ("resume", "full") and self.saved.data == data_identity(self.settings)

    @property
    def length(self) -> int:
        """The stage's length, as `${epochs}`, `${tokens}` or `${steps}` gives it."""
        settings = self.settings
        return settings.epochs or settings.tokens or settings.steps or (settings.until_step or 0) - self.stage_start

    def changes(self, *sections: str) -> bool:
        """Whether any of the sections differs from the previous stage's."""
        before, now = self.saved.counted_config or self.saved.config, self.settings.plain()
        return any(digest(before.get(key)) != digest(now.get(key)) for key in sections)

    @property
    def changes_adapter(self) -> bool:
        """Whether this stage drops the `adapter` of the stage before, or starts a fresh one. Dropout may differ."""
        before, now = (self.saved.counted_config or self.saved.config).get("adapter"), self.settings.adapter
        if not (before or now):
            return False
        if self.kind == "none" or self.settings.average:
            return True
        return _without_dropout(before or {}) != _without_dropout(now or {})

    def span(self) -> StageSpan:
        span = StageSpan.of(self.settings, self.stage_start, self.stage_start_position)
        return span.with_tokens(self.step, self.own_tokens)

    def selection(self) -> dict[str, Any]:
        """Return the saved state of `Selection`. Each stage has its own best score, but `continue` inherits it."""
        if self.is_resume:
            return self.saved.selection
        if self.entry and self.settings.continues:
            return {"validations": self.entry.selection["validations"]}
        return {}

    def table_layout(self) -> TableLayout | None:
        """Return the layout with which the model has read its training table so far."""
        if self.entry is None or self.entry.table is None or self.kind == "none":
            return None
        return TableLayout(**self.entry.table)

    def release(self) -> None:
        """Drop the checkpoint, and with it the open file, once everything is restored."""
        self.checkpoint, self.entry = {}, None


def _without_dropout(adapter: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in adapter.items() if "dropout" not in key}


def find_start_point(folder: StageFolder, stage: Stage, process_group: ProcessGroup) -> StartPoint:
    """Choose the checkpoint on rank 0, and open it on all ranks."""
    choice = process_group.from_rank(0, lambda: choose(folder, stage))
    return replace(_open_start_point(folder, stage, choice), rollbacks=choice.rollbacks, path=choice.path)


def _open_start_point(folder: StageFolder, stage: Stage, choice: Choice) -> StartPoint:
    if choice.path is None:
        return _fresh_or_external(folder.store, stage)
    is_zero = stage.settings.trainer.strategy == "zero" and stage.settings.resources.world_size > 1
    path = atomic.wait_until_visible(choice.path)
    checkpoint = decode(load_checkpoint(path, lazily=stage.settings.is_sharded, lazy_optimizers=is_zero))
    entry = _without_secrets(StageEntry.read(checkpoint[ENTRY_KEY]), stage)
    step, settings = checkpoint["global_step"], stage.fingerprinted
    if choice.is_own:
        position, start_position = DataPosition(**entry.place), DataPosition(**entry.start_place)
        if selection := selection_for(stage, entry, step):  # the checkpoint may be from a stage of another length
            entry = replace(
                entry, selection=selection, ended_by_callback=entry.ended_by_callback or bool(selection["ended_by"])
            )
        start = StartPoint("resume", settings, step, position, entry.start, start_position, checkpoint, entry)
        return replace(start, own_tokens=entry.own_tokens[1] if entry.own_tokens else 0)
    if stage.parent:  # the parent's result may be its best checkpoint rather than its last
        step = folder.store.folder(stage.parent).record().reached or step
    elif entry.counted_config or stage.fingerprinted_settings:
        entry = _fingerprinted_like(stage, entry)
    _check_length(stage, step)
    position = _position_after_handoff(settings, entry, step)
    return StartPoint(settings.handoff, settings, step, position, step, position, checkpoint, entry)


def _without_secrets(entry: StageEntry, stage: Stage) -> StageEntry:
    """Return the entry with secrets replaced by the stage's references, so that their values are not compared."""
    if not secret_values.are_in_use():
        return entry
    saved = entry.counted_config or entry.config
    fingerprinted = with_references(saved, stage.fingerprinted.plain())
    if fingerprinted == saved:
        return entry
    old, new = Settings.model_validate(saved), Settings.model_validate(fingerprinted)
    renamed = {digest(before): digest(now) for before, now in zip(old.callbacks, new.callbacks, strict=True)}
    return replace(
        entry,
        config=with_references(entry.config, stage.settings.plain()),
        counted_config=fingerprinted if entry.counted_config else None,
        data=data_identity(new),
        callbacks={key: renamed.get(value, value) for key, value in entry.callbacks.items()},
    )


def _fingerprinted_like(stage: Stage, entry: StageEntry) -> StageEntry:
    """Adapt the entry of another run, which may have fingerprinted untracked settings with different placeholders."""
    untracked = stage.settings.untracked
    before = with_untracked_values(Settings.model_validate({**entry.config, "untracked": untracked}), {})
    now = with_untracked_values(stage.settings, {})
    has_same_data = data_identity(before) == data_identity(now)
    written, fingerprinted = now.plain(), stage.fingerprinted.plain()
    config = {
        key: fingerprinted.get(key) if value == written.get(key) else value for key, value in before.plain().items()
    }
    return replace(entry, counted_config=config, data=data_identity(stage.fingerprinted) if has_same_data else "")


def _fresh_or_external(store: Store, stage: Stage) -> StartPoint:
    """Return the start point of a new run or an external checkpoint. Either way, the data starts a new epoch."""
    settings = stage.fingerprinted
    step, epoch = 0, 0
    if settings.continues:
        step, epoch = step_and_epoch(open_input(store, stage, settings.continues))
        _check_length(stage, step)
    position = DataPosition.start_of(epoch, origin=step)
    return StartPoint("foreign" if settings.continues else "fresh", settings, step, position, step, position)


def _position_after_handoff(settings: Settings, parent: StageEntry, step: int) -> DataPosition:
    position = DataPosition(**parent.place)
    if settings.handoff != "full":
        return DataPosition.start_of(0, origin=step)
    if parent.data != data_identity(settings):
        before = Settings.model_validate(parent.counted_config or parent.config)
        earlier = with_past(position, before, parent.evidence["sizes"] if parent.evidence else [])
        return replace(DataPosition.start_of(position.epoch, origin=step), earlier=earlier or None)
    if settings.loader.batch_size:
        return position.for_batch_size(parent.batch_size, settings.loader.batch_size)
    return position


def _check_length(stage: Stage, step: int) -> None:
    if stage.stops_at is not None and stage.stops_at < step and not stage.settings.debug:
        raise ConfigError(
            f"{stage.where('stops_at')} needs {stage.name}, but that stage starts at step {step}. "
            "Steps count from the start of the run. Name a later step, or the stage that contains this step."
        )
    for index, skip in enumerate(stage.settings.skip):
        if problem := skip_problem(skip.at, step):
            raise ConfigError(f"{stage.where('skip', index, 'at')} {problem}")
    until = stage.settings.until_step
    if until is not None and until < step:
        raise ConfigError(
            f"{stage.where('until_step')} is {until}, but the stage before has reached step {step}. "
            f"until_step counts from the start of the run; for that many more, write steps: {until}."
        )


def _tables(entry: StageEntry | None) -> list[bytes]:
    return [table.numpy().tobytes() for table in entry.curves] if entry else []


def open_curves(folder: StageFolder, stage: Stage, start: StartPoint) -> Curves:
    """Truncate metrics.csv to the step at which this attempt starts."""
    table = MetricsTable(folder.metrics)
    if not start.is_resume:  # after `continue`, no other folder holds the earlier rows
        taken_over = _tables(start.entry) if stage.settings.continues else []
        table.start_with([zlib.decompress(one) for one in taken_over], start.step)
    elif start.saved.curves and not hidden_copy(folder.metrics).exists():
        table.start_with([zlib.decompress(_tables(start.entry)[-1])], start.step)
    else:
        table = MetricsTable.open(folder.metrics, start.step)

    def earlier() -> list[bytes]:
        result = folder.store.folder(stage.parent).final_checkpoint() if stage.parent else None
        return _tables(load_entry(result)) if result else []

    return Curves(table, functools.cache(earlier))
