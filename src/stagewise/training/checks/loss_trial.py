"""Decides before a stage's first step whether its loss needs the outputs of the whole batch.

The model runs on four pairs of samples, and the loss then runs by itself on combinations of their outputs. So
BatchNorm, dropout and batch transforms play no part.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError
from stagewise.training.checks import sample_trials
from stagewise.training.checks.extra_passes import Irreversible, extra_pass, in_eval_mode
from stagewise.training.checks.sample_trials import Totals, TrialBatches, totals_of
from stagewise.training.lightning.internals import apply_batch_hooks
from stagewise.training.lightning.other_processes import recording_distributed_calls
from stagewise.training.losses.mixup import Blend
from stagewise.training.losses.objectives import Losses
from stagewise.training.losses.reductions import is_pytorchs_own
from stagewise.training.losses.whole_batch import Part, joined_part, map_tensors, refusal, tensors_in
from stagewise.training.model.whole_batch_module import WholeBatchModule
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.state.attempt_context import AttemptContext

log = logging.getLogger(__name__)

_PAIR = 2
_NOISE = 0.9


def choose_loss_scope(context: AttemptContext, *, is_divided: bool) -> None:
    """Tell the module whether its loss gets the whole batch. A resume keeps the stage's choice. All ranks call this."""
    module, start, group = context.module, context.start_point, context.process_group
    if not isinstance(module, WholeBatchModule):
        return
    chosen = start.saved.whole_batch_loss if start.is_resume else context.stage.settings.loader.whole_batch_loss
    functions = module.loss.functions if isinstance(module.loss, Losses) else [module.loss]
    is_open = chosen is None and not all(map(is_pytorchs_own, functions))
    obstacle = None
    if is_open or (chosen and is_divided):
        needs_all_ranks = context.stage.settings.is_sharded and group.size > 1
        load = partial(TrialBatches.load, context.loop.data, _PAIR)
        trial = _LossTrial(
            context, group.from_rank(0, load) if needs_all_ranks else load() if group.rank == 0 else None
        )
        found = trial.run()
        compares, obstacle = group.from_rank(0, lambda: found)
        chosen = chosen or compares
    module.give_loss_whole_batch(bool(chosen))
    if chosen and is_divided and obstacle:
        raise StagewiseError(f"{context.stage.where('loss' if context.stage.settings.loss else 'losses')}: {obstacle}")
    if chosen and is_open:
        log.info("The loss is not a mean over samples, so it gets the outputs of the whole batch.")


class _LossTrial:
    def __init__(self, context: AttemptContext, batches: TrialBatches | None) -> None:
        assert isinstance(context.module, WholeBatchModule)
        self.context = context
        self.module = context.module
        self.batches = batches
        self.rounding = sample_trials.rounding_of(context.stage.settings.trainer)

    def run(self) -> tuple[bool, str | None]:
        """Return whether the loss compares samples, and why it cannot get a divided batch's outputs, if it cannot.

        Where the trial fails, the check of the division will find that the result depends on it.
        """
        if self.batches is not None:
            with suppress(Exception, Irreversible), _sparing_lazy_layers(self.module):
                return self._in_extra_pass(self.batches)
        return False, None

    def _in_extra_pass(self, batches: TrialBatches) -> tuple[bool, str | None]:
        with self.context.process_group.as_single_process():
            return extra_pass(self.context.trainer, partial(self._try, batches))

    def _try(self, batches: TrialBatches) -> tuple[bool, str | None]:
        parts = [self._part(group, _PAIR, number) for number, group in enumerate(batches.groups)]
        with recording_distributed_calls(self.context.trainer) as calls, suppress(Exception):
            self._loss(parts[0], _PAIR, 0)  # which may need more samples
        if calls:  # it gathers the samples itself
            return False, str(refusal(f"it also uses {calls[0]} itself", "Remove that from the loss"))
        try:
            joined_part(parts)
        except StagewiseError as error:
            return self._compares_in_whole_steps(batches), str(error)
        return any(self._compares(four) for four in self._combinations(parts)), self._numbered_targets(batches)

    def _combinations(self, parts: list[Part]) -> Iterator[list[Part]]:
        """The real outputs; then noisy ones of repeated samples, as a new model's may be equal, and classes be many."""
        yield parts
        reseed(derive_seed("loss trial"))
        yield [replace(parts[at], output=map_tensors(_noisy, parts[at].output)) for at in (0, 0, 3, 3)]

    def _compares(self, parts: list[Part]) -> bool:
        batches, (of_swap, of_halves) = TrialBatches.of_groups(_PAIR, parts, joined_part), self.rounding
        with suppress(Exception):  # on so few samples, or on noise
            if all(total.is_finite for total in self._loss(batches.pairs[0], 2 * _PAIR, 0).values()):
                interact = sample_trials.samples_interact(batches, self._loss, of_swap)
                return interact or not sample_trials.halves_add_up(batches, self._loss, of_halves)
        return False

    def _compares_in_whole_steps(self, batches: TrialBatches) -> bool:
        """For outputs that cannot be joined: whether samples affect each other's loss, but not output."""

        def of_loss(batch: Any, samples: int, seed: int) -> Totals:
            return self._loss(self._part(batch, samples, seed), samples, seed)

        def of_model(batch: Any, samples: int, seed: int) -> Totals:
            return totals_of(self.module.stand_in_terms(self._part(batch, samples, seed).output), samples)

        with in_eval_mode(self.module.model):
            in_loss, in_model = (
                sample_trials.samples_interact(batches, measure, self.rounding.of_swap)
                for measure in (of_loss, of_model)
            )
        return in_loss and not in_model

    def _numbered_targets(self, batches: TrialBatches) -> str | None:
        """Describe a target whose integers refer to the batch, as `arange(len(batch))` does."""
        both, *halves = batches.halves[0]
        whole, again = (self._part(one, 2 * _PAIR, seed) for seed, one in enumerate((both, batches.halves[1][0])))
        divided = joined_part([self._part(half, _PAIR, 0) for half in halves])
        for one, repeated, other in zip(*(tensors_in(part.rest) for part in (whole, again, divided)), strict=True):
            if not one.is_floating_point() and torch.equal(one, repeated) and not torch.equal(one, other):
                problem = "a sample's target depends on its micro-batch, as arange(len(batch)) does"
                return str(refusal(problem, "Make such a target within the loss"))
        return None

    def _part(self, batch: Any, samples: int, seed: int) -> Part:
        trainer = self.context.trainer

        def run() -> Part:
            reseed(derive_seed("loss trial", seed))
            prepared = apply_batch_hooks(trainer, copy.deepcopy(batch))
            with trainer.precision_plugin.train_step_context():
                return self.module.part_for(prepared)

        part = trainer.strategy.run_model(run) if isinstance(trainer.strategy, OrderedStrategy) else run()
        target, weights = part.rest
        return Part(part.output, (target.target if isinstance(target, Blend) else target, weights), samples)

    def _loss(self, part: Part, samples: int, seed: int) -> Totals:
        reseed(derive_seed("loss trial", seed))
        output, rest = map_tensors(Tensor.clone, (part.output, part.rest))  # a loss may work in place
        with self.context.trainer.precision_plugin.train_step_context():
            return totals_of(self.module.terms_of(output, *rest, counts=True), samples)


def _noisy(tensor: Tensor) -> Tensor:
    """A probability stays one. A tensor without samples, such as a temperature, stays as it is."""
    is_of_samples = tensor.is_floating_point() and tensor.ndim and len(tensor) == _PAIR
    return tensor.lerp(torch.rand(tensor.shape).to(tensor), _NOISE) if is_of_samples else tensor


@contextmanager
def _sparing_lazy_layers(module: WholeBatchModule) -> Iterator[None]:
    """Context with a copy of the model, if that has a layer which is to draw its weights in the first step."""
    model = module.model
    try:
        if any(map(is_lazy, model.parameters())):
            module.model = copy.deepcopy(model)
        yield
    finally:
        module.model = model
