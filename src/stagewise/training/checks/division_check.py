"""Checks whether the result can depend on how a batch is divided among micro-batches and processes.

It runs on an undivided batch too, as a later run may divide it. Some steps are watched for changes of state, and after
a few of them the step is tried on other batches. A result that cannot be shown to be independent is dependent.
"""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torchmetrics import Metric, MetricCollection

from stagewise.data.seeds import derive_seed, reseed
from stagewise.training.checks import sample_trials
from stagewise.training.checks.extra_passes import Irreversible, extra_pass, in_eval_mode, training_objects
from stagewise.training.checks.sample_trials import Totals, TrialBatches, totals_of
from stagewise.training.lightning.internals import (
    apply_batch_hooks,
    overridden_anywhere,
    with_callback,
)
from stagewise.training.lightning.other_processes import as_other_process, recording_distributed_calls
from stagewise.training.model.train_module import train_module
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.training.state.training_state import DependenceState
from stagewise.user_state.owners import Search
from stagewise.user_state.snapshot import Snapshot

log = logging.getLogger(__name__)

_TRIED_STEPS = (1, 16, 256, 4096, 65536)  # counted within an attempt; its last step and an epoch's first are tried too
_TIME_FRACTION = 0.005  # of the training time, for all trials after the first
_TRIAL_SEED = "division"
_INTERACTING = "a sample's loss depends on the others in its micro-batch"
_UNEVEN = "the losses of two half batches do not add up to that of the whole"


class Dependence(NamedTuple):
    """Why the result depends on the micro-batch size, and whether it also depends on the process count."""

    reason: str
    on_processes: bool = False


class _Watch(Callback):
    """Notes what a micro-batch changes before its backward pass, and in the hooks after its update."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.found: list[Dependence] = []
        self.snapshot: Snapshot | None = None

    def start(self) -> None:
        has_hooks = train_module(self.trainer.lightning_module).has_user_hooks
        search = Search(in_data=has_hooks, leave_out=lambda value: isinstance(value, Metric | MetricCollection))
        self.snapshot = Snapshot(training_objects(self.trainer, with_data=has_hooks), search, weights=True)

    def stop(self) -> None:
        snapshot, self.snapshot = self.snapshot, None
        for change in snapshot.changes() if snapshot else ():
            assert snapshot is not None
            if not isinstance(snapshot.owners[change.path], _NormBase) and change.name != "training":
                self.found.append(Dependence(f"a micro-batch changes {snapshot.describe(change)}", on_processes=True))

    def on_before_backward(self, *_: Any) -> None:
        self.stop()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.snapshot:  # still open, so there was no backward pass
            self.found.append(Dependence("training_step skips micro-batches"))
        self.start()


class DivisionCheck:
    """All ranks call this. Rank 0 decides, unless the model is sharded and needs all ranks to run."""

    def __init__(self, context: AttemptContext, state: DependenceState) -> None:
        self.context = context
        self.state = state
        self.first_step = context.start_point.step
        self.needs_all_ranks = context.stage.settings.is_sharded and context.process_group.size > 1
        self.batch: Any = None  # a copy of a micro-batch, until it has been tried
        self.began = time.monotonic()
        self.trial_seconds: list[float] = []

    def watches_next_step(self, *, is_last: bool) -> bool:
        is_due = is_last or self._starts_epoch or (self.context.loop.step + 1 - self.first_step).bit_count() == 1
        return is_due and not self.state.is_settled and (self.needs_all_ranks or self.context.process_group.rank == 0)

    @contextmanager
    def watching(self, batch: Any, *, is_last: bool) -> Iterator[None]:
        """Context around the last micro-batch of a watched step."""
        context = self.context
        is_due = is_last or self._starts_epoch or context.loop.step + 1 - self.first_step in _TRIED_STEPS
        is_tried = is_due and self._has_time(is_last=is_last)
        self.batch = _copied(batch) if is_tried else None
        with self.watching_state(with_structure=True):
            yield
        if is_tried and not self.state.is_settled:
            batches = self._trial_batches if self._tries_samples else None
            began, found = time.monotonic(), self._by_trial(batches)
            self.trial_seconds.append(time.monotonic() - began)
            self._note(context.process_group.from_rank(0, lambda: found) if self.needs_all_ranks else found)
        self.batch = None

    @property
    def _starts_epoch(self) -> bool:
        """Whether a LightningModule, whose loss may depend on the epoch, starts epoch 0-16, 32, 64 and so on."""
        position = self.context.loop.position
        epoch = position.epoch - position.first_epoch
        return (
            self.context.train_module.has_user_hooks and position.step == 0 and (epoch < 16 or epoch.bit_count() == 1)
        )

    def _has_time(self, *, is_last: bool) -> bool:
        allowed = max(2 if is_last else 1, _TIME_FRACTION * (time.monotonic() - self.began))
        has_time = sum(self.trial_seconds) + min(self.trial_seconds, default=0) <= allowed
        return self.context.process_group.from_rank(0, lambda: has_time) if self.needs_all_ranks else has_time

    def _note(self, found: list[Dependence]) -> None:
        if found and self.state.depend_on_division(*max(found, key=lambda one: one.on_processes)):
            division = self.state.division
            assert division is not None
            log.info(
                "The result depends on %s, as %s. A change to that outdates it.", division.subject, division.reason
            )
            if division.reason in (_INTERACTING, _UNEVEN) and (advice := self._advice()):
                log.info("%s", advice)

    def _advice(self) -> str | None:
        settings = self.context.stage.settings
        if settings.objective:
            return "If the objective's loss is a mean over tokens or other items, return their number as loss_count."
        is_open = (settings.loss or settings.losses) and settings.loader.whole_batch_loss is None
        if is_open and not self.context.train_module.loss_gets_whole_batch:
            return "If it is the loss that compares samples, loader.whole_batch_loss: true gives it the whole batch."
        return None

    @contextmanager
    def watching_state(self, *, with_structure: bool = False) -> Iterator[None]:
        """Context that detects changes of state. It also covers the first micro-batch, where a model may initialize."""
        context, watch = self.context, _Watch(self.context.trainer)
        watch.start()
        with with_callback(context.trainer, watch, first=True):
            yield
        watch.stop()
        found = list(self._by_structure()) if with_structure else []
        if context.module.automatic_optimization:
            found += watch.found
        if self.needs_all_ranks:
            found = [one for of_rank in context.process_group.gather(found) for one in of_rank]
        self._note(found)

    def _by_structure(self) -> Iterator[Dependence]:
        context, module = self.context, self.context.module
        if not module.automatic_optimization:
            yield Dependence("the module optimizes by hand", on_processes=True)
        for name, part in module.named_modules():
            sees_whole_batch = context.train_module.loss_gets_whole_batch and name.partition(".")[0] == "loss"
            if (
                isinstance(part, _BatchNorm)
                and not sees_whole_batch
                and (part.training or not part.track_running_stats)
            ):
                is_synchronized = isinstance(part, nn.SyncBatchNorm)
                yield Dependence(f"{name.removeprefix('model.')} is a {type(part).__name__}", is_synchronized)
        for hook in ("on_before_backward", "on_after_backward"):
            if overridden_anywhere(context.trainer, hook):
                yield Dependence(f"{hook} sees the gradients of micro-batches", on_processes=True)
        if any(parameter._backward_hooks for parameter in module.parameters()):  # noqa: SLF001
            yield Dependence("a hook on a parameter sees the gradient of each micro-batch")

    @cached_property
    def _trial_batches(self) -> TrialBatches | None:
        data = self.context.loop.data
        load = partial(TrialBatches.load, data, 2 if data.layout.micro_batch_size >= 4 else 1)
        return self.context.process_group.from_rank(0, load) if self.needs_all_ranks else load()

    @property
    def _tries_samples(self) -> bool:
        return self.state.division is None and not self.context.loop.data.source.parts[0].prebatched

    def _by_trial(self, batches: TrialBatches | None) -> list[Dependence]:
        context = self.context
        found = [Dependence("its samples cannot be tried")] if self._tries_samples and batches is None else []
        if self.needs_all_ranks:
            self.batch = context.process_group.from_rank(0, lambda: self.batch)
        try:
            with context.process_group.as_single_process():
                return found + extra_pass(context.trainer, partial(self._try, batches))
        except (Exception, Irreversible) as error:
            return [Dependence(f"its step cannot be tried: {_first_line(error)}", on_processes=True)]

    def _try(self, batches: TrialBatches | None) -> list[Dependence]:
        batch, trainer = batches.pairs[0] if batches else self.batch, self.context.trainer
        with recording_distributed_calls(trainer) as questions:
            first = self._totals(batch, 1, 0)
        if questions:
            return [Dependence(f"its step uses {questions[0]}", on_processes=True)]
        if self.context.train_module.has_user_hooks:
            with as_other_process(trainer):
                second = self._totals(batch, 1, 0, index=1)
            if not sample_trials.are_equal(first, second):
                return [Dependence("its loss goes by the rank, by batch_idx or by earlier calls", on_processes=True)]
        if batches is None:
            return []
        try:
            return [Dependence(reason) for reason in self._try_samples(batches)]
        except Exception as error:
            return [Dependence(f"its step fails on a few samples: {_first_line(error)}")]

    def _try_samples(self, batches: TrialBatches) -> Iterator[str]:
        rounding = sample_trials.rounding_of(self.context.stage.settings.trainer)
        if sample_trials.samples_interact(batches, self._totals, rounding.of_swap):
            yield _INTERACTING
            return
        real = batches.with_halves_of(self.batch, self.context.loop.data.layout.micro_batch_size)
        if not all(self._halves_add_up(tried, rounding.of_halves) for tried in (batches, real) if tried):
            yield _UNEVEN

    def _halves_add_up(self, batches: TrialBatches, rounding: float) -> bool:
        try:
            with in_eval_mode(self.context.module):  # no dropout, as its masks depend on the batch's shape
                return sample_trials.halves_add_up(batches, self._totals, rounding)
        except Exception:  # the model has no loss in eval mode
            return sample_trials.halves_add_up(batches, self._totals, rounding)

    def _totals(self, batch: Any, samples: int, seed: int, index: int = 0) -> Totals:
        trainer = self.context.trainer

        def run() -> Totals:
            reseed(derive_seed(_TRIAL_SEED, self.context.loop.step, seed))
            prepared = apply_batch_hooks(trainer, copy.deepcopy(batch))
            with trainer.precision_plugin.train_step_context():
                return totals_of(self.context.train_module.loss_terms(prepared, index), samples)

        if isinstance(trainer.strategy, OrderedStrategy) and self.needs_all_ranks:
            return trainer.strategy.run_model(run)  # type: ignore[no-any-return]
        try:
            return run()
        except RuntimeError:  # a step may compute gradients itself
            with torch.enable_grad():
                return run()


def _copied(batch: Any) -> Any:
    """Return a deep copy, as hooks may change a batch in place. None if the batch cannot be copied."""
    try:
        return copy.deepcopy(batch)
    except Exception:
        return None


def _first_line(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0].rstrip(".")[:200]
