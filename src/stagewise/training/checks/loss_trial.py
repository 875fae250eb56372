"""Decides before a stage's first step whether its loss needs the outputs of the whole batch.

The model runs on the first samples, a few at a time, and the loss then runs by itself on combinations of their outputs.
So BatchNorm, dropout and batch transforms play no part.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stagewise.data.loading.training_data import TrainingData
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError
from stagewise.training.checks import sample_trials
from stagewise.training.checks.extra_passes import Irreversible, extra_pass, in_eval_mode
from stagewise.training.checks.sample_trials import Totals, TrialBatches, totals_of
from stagewise.training.lightning.internals import apply_batch_hooks
from stagewise.training.lightning.other_processes import recording_distributed_calls
from stagewise.training.losses.mixup import Blend
from stagewise.training.losses.objectives import Losses
from stagewise.training.losses.reductions import Reduction, Term, is_pytorchs_own
from stagewise.training.losses.whole_batch import Part, joined_part, map_tensors, refusal, tensors_in
from stagewise.training.model.whole_batch_module import WholeBatchModule
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.state.attempt_context import AttemptContext

log = logging.getLogger(__name__)

_PAIR = 2
_NOISE = 0.9
_CHUNKS, _CHUNK_SIZE = 32, 8  # at most
_CHUNKS_BYTES = 1 << 27  # of their inputs, and again of their outputs


class _Samples(NamedTuple):
    few: TrialBatches  # groups of two
    chunks: list[Any]  # the first batches of `size` samples, as a few may all have one class, or lack a rare one
    size: int

    @classmethod
    def load(cls, data: TrainingData) -> Self | None:
        if (few := TrialBatches.load(data, _PAIR)) is None:
            return None
        size = min(max(data.layout.micro_batch_size, _PAIR), _CHUNK_SIZE)
        wanted = [(range(at * size, (at + 1) * size), 0) for at in range(_affordable(few.groups[0], size))]
        return cls(few, (wanted and data.trial_batches(wanted)) or [], size)


def _affordable(of_pair: Any, size: int) -> int:
    """How many chunks to try, as a multiple of four."""
    of_chunk = sum(tensor.nbytes for tensor in tensors_in(of_pair) if not tensor.is_sparse) * size // _PAIR
    return min(_CHUNKS, _CHUNKS_BYTES // max(1, of_chunk)) // 4 * 4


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
        load = partial(_Samples.load, context.loop.data)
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
    def __init__(self, context: AttemptContext, samples: _Samples | None) -> None:
        assert isinstance(context.module, WholeBatchModule)
        self.context = context
        self.module = context.module
        self.samples = samples
        self.rounding = sample_trials.rounding_of(context.stage.settings.trainer)

    def run(self) -> tuple[bool, str | None]:
        """Return whether the loss compares samples, and why it cannot get a divided batch's outputs, if it cannot.

        Where the trial fails, the check of the division will find that the result depends on it.
        """
        if self.samples is not None:
            with suppress(Exception, Irreversible), _sparing_lazy_layers(self.module):
                return self._in_extra_pass(self.samples)
        return False, None

    def _in_extra_pass(self, samples: _Samples) -> tuple[bool, str | None]:
        with self.context.process_group.as_single_process():
            return extra_pass(self.context.trainer, partial(self._try, samples))

    def _try(self, samples: _Samples) -> tuple[bool, str | None]:
        pairs = [self._part(group, _PAIR, number) for number, group in enumerate(samples.few.groups)]
        with recording_distributed_calls(self.context.trainer) as calls:
            self._finite_loss(pairs[0])
        if calls:  # it gathers the samples itself
            return False, str(refusal(f"it also uses {calls[0]} itself", "Remove that from the loss"))
        try:
            joined_part(pairs)
            self._refuse_wrong_join(samples.few)
            batches = samples.chunks[: _affordable(pairs[0].output, samples.size)]
            chunks = [self._part(batch, samples.size, number) for number, batch in enumerate(batches)]
            if chunks and self._needs_more_samples(chunks):
                return True, None
        except StagewiseError as error:
            return self._compares_in_whole_steps(samples.few), str(error)
        return any(map(self._compares, self._combinations(pairs, chunks))), None

    def _combinations(self, pairs: list[Part], chunks: list[Part]) -> Iterator[list[Part]]:
        """Yield four parts at a time."""
        yield pairs
        reseed(derive_seed("loss trial"))
        # A new model's outputs may all be equal, and among many classes no two samples may have the same.
        yield [replace(pairs[at], output=map_tensors(_noisy, pairs[at].output)) for at in (0, 0, 3, 3)]
        yield from (chunks[at : at + 4] for at in range(0, len(chunks), 4))
        if quarter := len(chunks) // 4:
            yield [joined_part(chunks[at : at + quarter]) for at in range(0, len(chunks), quarter)]

    def _compares(self, parts: list[Part]) -> bool:
        batches, (of_swap, of_halves) = TrialBatches.of_groups(parts[0].samples, parts, joined_part), self.rounding
        with suppress(Exception):  # on so few samples, or on noise
            if self._finite_loss(batches.pairs[0]):
                interact = sample_trials.samples_interact(batches, self._loss, of_swap)
                return interact or not sample_trials.halves_add_up(batches, self._loss, of_halves)
        return False

    def _needs_more_samples(self, chunks: list[Part]) -> bool:
        """Whether the loss works on all chunks together, but fails on one, or has a term that is zero on each."""
        whole, each = self._finite_loss(joined_part(chunks)), list(map(self._finite_loss, chunks))
        return bool(whole) and (not all(each) or any(not any(one[name].value for one in each) for name in whole))

    def _compares_in_whole_steps(self, batches: TrialBatches) -> bool:
        """For outputs that cannot be joined: whether samples affect each other's loss, but not output."""

        def of_loss(batch: Any, samples: int, seed: int) -> Totals:
            return self._loss(self._part(batch, samples, seed), samples, seed)

        def of_model(batch: Any, samples: int, seed: int) -> Totals:
            """A sum, as the samples may have different numbers of rows."""
            total = self.module.stand_in_loss(self._part(batch, samples, seed).output, torch.sum)
            return totals_of({"": Term(total, Reduction(is_sum=True))}, samples)

        with in_eval_mode(self.module.model):
            in_loss, in_model = (
                sample_trials.samples_interact(batches, measure, self.rounding.of_swap)
                for measure in (of_loss, of_model)
            )
        return in_loss and not in_model

    def _refuse_wrong_join(self, batches: TrialBatches) -> None:
        """Raise if the joined outputs and targets of two halves are not those of their whole."""
        both, *halves = batches.halves[0]
        whole, again = (self._part(one, 2 * _PAIR, seed) for seed, one in enumerate((both, batches.halves[1][0])))
        divided = joined_part([self._part(half, _PAIR, 0) for half in halves])
        for one, other in zip(*(tensors_in([part.output, part.rest]) for part in (whole, divided)), strict=False):
            if one.shape != other.shape:
                problem = f"a tensor has the shape {list(one.shape)} for 4 samples, and {list(other.shape)} if joined"
                raise refusal(problem, "Let the model return each sample's features, and compare them in the loss")
        for one, repeated, other in zip(*(tensors_in(part.rest) for part in (whole, again, divided)), strict=False):
            if not one.is_floating_point() and torch.equal(one, repeated) and not torch.equal(one, other):
                problem = "a sample's target depends on its micro-batch, as arange(len(batch)) does"
                raise refusal(problem, "Make such a target within the loss")
        for one, mean in zip(tensors_in(whole.output), tensors_in(divided.output), strict=False):
            if not one.ndim and one.is_floating_point() and abs(one - 2 * mean) < abs(one - mean) / 2:
                halved = map_tensors(lambda tensor: tensor / 2 if tensor is one else tensor, whole.output)  # noqa: B023
                if self._finite_loss(replace(whole, output=halved)) != self._finite_loss(whole):
                    raise refusal("the model returns a sum over its samples", "Return a value for each sample")

    def _finite_loss(self, part: Part) -> Totals:
        """Empty if the loss fails or is not finite, as it may on few samples."""
        with suppress(Exception):
            totals = self._loss(part, part.samples, 0)
            return totals if all(total.is_finite for total in totals.values()) else {}
        return {}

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
