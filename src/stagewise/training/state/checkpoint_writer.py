"""Writes a stage's checkpoints in the background, and keeps stage.json up to date."""

import copy
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule

from stagewise.checkpoints import checksums, retention
from stagewise.checkpoints.frozen_weights import FrozenFile
from stagewise.checkpoints.retention import RetentionPolicy
from stagewise.checkpoints.stage_entry import ENTRY_KEY, StageEntry
from stagewise.checkpoints.state_dicts import result_weights, weights_digest
from stagewise.checkpoints.storage import join_shards, load_checkpoint, save_checkpoint
from stagewise.errors import Diverged, StagewiseError, how_to_continue
from stagewise.plan.results import WHOLE_LENGTH
from stagewise.plan.rollbacks import BACK_STEPS, RECOVERY
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.training.control.cadence import is_milestone
from stagewise.training.control.loss_watch import REMEDY, count_infinities, count_non_finite, weights_problem
from stagewise.training.control.selection import ValidationResult
from stagewise.training.logs.metrics_logger import MetricsWriter
from stagewise.training.model.adapters import with_merged_adapters
from stagewise.training.model.train_module import user_model
from stagewise.training.parallel.sharded_tensors import replace_shards
from stagewise.training.state.checkpoint_reuse import rely_on_length
from stagewise.training.state.rollback_history import record_history, saved_history
from stagewise.training.state.step_provenance import SpanRecorder, StepRecorder
from stagewise.weights.loading.adapter_layers import has_adapter

if TYPE_CHECKING:
    from stagewise.training.state.shard_writer import ShardWriter

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Details:
    """What `_write` needs besides the checkpoint."""

    curves: Future[list[bytes]]  # done once metrics.csv is on disk up to the step
    policy: RetentionPolicy
    best: ValidationResult | None
    is_last: bool


class CheckpointWriter:
    """Rank 0's part of saving."""

    def __init__(
        self,
        folder: StageFolder,
        stage: Stage,
        metrics: MetricsWriter,
        shard_writer: "ShardWriter | None",
        recorder: SpanRecorder | StepRecorder,
    ) -> None:
        self.recorder = recorder
        self.shard_writer = shard_writer
        self.folder = folder
        self.stage = stage
        self.metrics = metrics
        self.infinities: dict[str, int] = {}  # for each weight, how many of its values may be infinite
        self.has_adapter = False
        self.frozen: FrozenFile | None = None  # only under an adapter, and not under fsdp
        self.longest_write = 0.0  # in seconds

    def note_first_weights(self, module: LightningModule) -> None:
        """Count the initial non-finite values. A checkpoint that has more of them is never written."""
        self.infinities = count_infinities(module)
        self.has_adapter = has_adapter(module)
        if self.has_adapter and not self.stage.settings.is_sharded:
            state = module.state_dict(keep_vars=True)
            keys = {key for key, value in state.items() if not getattr(value, "requires_grad", False)}
            self.frozen = FrozenFile(self.folder.frozen_weights, keys)

    def begin(self, step: int, conditions: list[str]) -> None:
        """Record which of the stage's `conditions` its result depends on."""
        recorded = self.folder.made_from.conditions
        lasting = {name: recorded[name] for name in (WHOLE_LENGTH, RECOVERY, BACK_STEPS) if name in recorded}
        discovered = {name: self.stage.conditions[name] for name in conditions}
        if (all_conditions := {**lasting, **discovered, **self.stage.certain_conditions}) != recorded:
            self.folder.note(conditions=all_conditions)
        self.folder.update(step=step)

    def prepare(
        self, policy: RetentionPolicy, best: ValidationResult | None, *, is_last: bool
    ) -> Callable[[dict[str, Any]], None]:
        """Return the function that writes this step's checkpoint."""
        is_selected = self.stage.settings.select == "best" and policy.best(policy.step)[:1] == [policy.step]
        curves = self.metrics.sync(policy.step, with_curves=is_last or is_selected)
        return partial(self._write, details=_Details(curves, policy, best, is_last))

    def _write(self, checkpoint: dict[str, Any], details: _Details) -> None:
        began = time.monotonic()
        step, settings = checkpoint["global_step"], self.stage.checkpointing
        if checkpoint[ENTRY_KEY]["length_was_read"] or self.stage.settings.selects:
            rely_on_length(self.folder, self.stage)
        if self.stage.recovery:
            entry = checkpoint[ENTRY_KEY]
            record_history(self.folder, saved_history(entry["rollbacks"], entry["losses"]))
        whole = count_non_finite({name: checkpoint["state_dict"].get(name) for name in self.infinities})

        def is_finite(in_shards: Mapping[str, int]) -> bool:
            return self._has_finite_weights({**whole, **in_shards}, step, is_last=details.is_last)

        tables = details.curves.result()
        self.recorder.save(checkpoint[ENTRY_KEY], is_last=details.is_last)
        checkpoint[ENTRY_KEY]["curves"] = [torch.frombuffer(bytearray(table), dtype=torch.uint8) for table in tables]
        if self.frozen:
            checkpoint = self.frozen.without_frozen(checkpoint)
        path, keep = self.folder.checkpoint_at(step), is_milestone(settings, step)
        if self.shard_writer:
            self.shard_writer.write(checkpoint, path, keep=keep, check=is_finite)
        elif is_finite({}):
            with retention.replacing_checkpoint(path, for_folder=False):
                save_checkpoint(checkpoint, path, keep=keep)
        if path.exists():
            self._record_and_prune(step, checkpoint[ENTRY_KEY], details)
        self.longest_write = max(self.longest_write, time.monotonic() - began)

    def _has_finite_weights(self, counts: Mapping[str, int], step: int, *, is_last: bool) -> bool:
        """With `recovery`, only warn: the next loss triggers the rollback, whenever checkpoints are saved."""
        problem = weights_problem(counts, self.infinities, step)
        if problem and (is_last or not self.stage.recovery):
            raise Diverged(f"{problem} {REMEDY}")
        if problem:
            log.warning("%s They are not saved.", problem)
        return problem is None

    def _record_and_prune(self, step: int, entry: Mapping[str, Any], details: _Details) -> None:
        found, best = retention.trailers(self.folder.checkpoints), details.policy.best(step)
        kept = sorted(trailer.step for trailer in found.values() if trailer.keep or trailer.step in best)
        of_entry = {name: entry[name] for name in ("start", "held", "length_was_read")}
        self.folder.update(step=step, best=_best_as_json(details.best), kept=kept, **of_entry)
        expendable = retention.expendable(found, self.stage.checkpointing.keep_last)
        retained = [trailer.step for path, trailer in found.items() if path not in expendable]
        needed = details.policy.steps([trailer.step for trailer in found.values()], retained)
        for path in expendable:
            if found[path].step not in needed:
                atomic.remove(path)

    def replace_weights(self, step: int, changed: Mapping[str, Any]) -> dict[str, Any] | None:
        """Rewrite the last checkpoint with the `changed` weights. Return the result's weights, or None if equal.

        A later stage continues from the weights as trained, which are kept under Lightning's `current_model_state`.
        """
        path = self.folder.checkpoint_at(step)
        checkpoint = load_checkpoint(path)
        saved = checkpoint["state_dict"]
        new = {key: value.detach().cpu() for key, value in changed.items() if key in saved}
        if weights_digest(new) == weights_digest({key: saved[key] for key in new}):
            return None
        checkpoint.setdefault("current_model_state", copy.copy(saved))
        saved.update(new)
        save_checkpoint(checkpoint, path, keep=checksums.read_trailer(path).keep)
        log.info("on_train_end changed weights. The result includes the change, but a later stage starts without it.")
        return result_weights(checkpoint)

    def finish(self, reached: int, best: int | None, ended_by: str, module: LightningModule) -> int:
        """Record the checkpoint of step `best`, or else the last one, as the result. Return its step."""
        step = reached if best is None else best
        if step != reached and (problem := self.problem_with_best(step)):
            raise StagewiseError(problem)
        if self.folder.checkpoint_at(step).is_dir():
            join_shards(self.folder.checkpoint_at(step), self.folder.result_at(step))
        checkpoint = load_checkpoint(self.folder.result_at(step), lazily=self.stage.settings.is_sharded)
        entry = StageEntry.read(checkpoint[ENTRY_KEY])
        weights = weights_digest(checkpoint["state_dict"])
        if self.has_adapter:
            self._complete(step, module)
        self.folder.remove_derived_files()
        self.folder.checkpoint.unlink(missing_ok=True)
        self.folder.update(
            state="done",
            step=step,
            reached=reached,
            ended_by=ended_by,
            weights=weights,
            hugging_face=bool(entry.pretrained or self.has_adapter),
            error=None,
        )
        return step

    def _complete(self, step: int, module: LightningModule) -> None:
        """Rewrite the result of a stage with an adapter, so that it is self-contained."""
        path = self.folder.result_at(step)
        checkpoint = load_checkpoint(path)
        replace_shards(module, checkpoint["state_dict"])
        whole = with_merged_adapters(checkpoint, user_model(module), self.stage)
        save_checkpoint(whole, path, keep=checksums.read_trailer(path).keep)
        if list(retention.trailers(self.folder.checkpoints)) == [path]:
            self.folder.frozen_weights.unlink(missing_ok=True)

    def problem_with_best(self, step: int) -> str | None:
        """Return why the best step's checkpoint cannot be the result, or None."""
        path = self.folder.checkpoint_at(step)
        try:
            checksums.verify(path)
        except (FileNotFoundError, checksums.DamagedCheckpoint):
            return (
                f"The best checkpoint, {path}, is {'damaged' if path.exists() else 'missing'}. Restore it from a "
                f"backup; or, to train those steps again, remove the checkpoints from step {step} on. "
                f"Then {how_to_continue()}."
            )
        return None


def _best_as_json(best: ValidationResult | None) -> dict[str, Any] | None:
    """Return the best validation in the form that stage.json stores."""
    if best is None or not math.isfinite(best.score):
        return None
    return {"step": best.step, "score": best.score, "metrics": best.metrics}
