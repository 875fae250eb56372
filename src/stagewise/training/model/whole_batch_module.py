"""The shared module for a `loss` or `losses` section, which may need the outputs of the whole batch."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from stagewise.data.seeds import derive_seed, generators_restored, reseed
from stagewise.nested import tree_leaves
from stagewise.training.losses.output_numbers import numbers_in
from stagewise.training.losses.reductions import Term
from stagewise.training.losses.whole_batch import Part, WholeBatchLoss, joined, map_tensors, tensors_in
from stagewise.training.model.shared_module import SharedModule, call_model, samples_in, split_batch
from stagewise.training.model.side_effects import without_side_effects
from stagewise.training.parallel.device_gathering import gather_on_device


class _Pending:
    """As attributes of the module, these would be taken for state and saved in checkpoints."""

    def __init__(self, seed: int, micro_batch_size: int) -> None:
        self.seed = seed
        self.micro_batch_size = micro_batch_size  # 0 if batches are not divided
        self.is_whole = False
        self.loss: WholeBatchLoss | None = None  # of the step that is under way


class WholeBatchModule(SharedModule):
    """Can give the loss the outputs of the whole batch, however that is divided. Call `configure` before any step."""

    def configure(self, seed: int, micro_batch_size: int) -> None:
        self._pending = _Pending(seed, micro_batch_size)

    def give_loss_whole_batch(self, is_whole: bool) -> None:
        self._pending.is_whole = is_whole

    @property
    @override
    def loss_gets_whole_batch(self) -> bool:
        return self._pending.is_whole

    def part_for(self, batch: Any) -> Part:
        inputs, target, weights = split_batch(self._transformed(batch))
        self._notify_observer(inputs)
        return Part(call_model(self.model, inputs), (target, weights), samples_in([inputs, target]))

    @override
    def loss_terms(self, batch: Any, *, counts: bool) -> dict[str, Term]:
        if self.loss_gets_whole_batch:
            return {"loss": Term(self.stand_in_loss(self.part_for(batch).output, torch.mean))}
        return super().loss_terms(batch, counts=counts)

    def stand_in_loss(self, output: Any, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """A loss of single outputs, with which a check can tell whether the model itself depends on the division."""
        tensors = [tensor.float().nan_to_num(0, 0, 0) for tensor in tensors_in(output)]
        # Normalizing fixes only one of the two terms. A single number is a mean or a sum already.
        terms = [reduce(tensor.square() + tensor.abs()) if tensor.ndim else tensor for tensor in tensors]
        return sum(terms, torch.zeros((), device=self.device))

    @property
    @override
    def looks_ahead(self) -> bool:
        if self.loss_gets_whole_batch:
            return self.trainer.accumulate_grad_batches * self.trainer.world_size > 1
        return super().looks_ahead

    @override
    def look_ahead(self, micro_batches: Iterable[Any]) -> None:
        """Get the outputs of all ranks' micro-batches of the next step."""
        if not self.loss_gets_whole_batch:
            super().look_ahead(micro_batches)
            return
        trainer: Any = self.trainer
        own = []
        with without_side_effects(self), trainer.precision_plugin.train_step_context():
            for batch in micro_batches:
                part = self._ordered.run_model(partial(self.part_for, batch)) if self._ordered else self.part_for(batch)
                # A copy, as an output may be a view of a large tensor, or a parameter.
                own.append(replace(part, output=map_tensors(lambda tensor: tensor.detach().clone(), part.output)))
        by_rank = gather_on_device(trainer.process_group, own) if trainer.world_size > 1 else [own]
        self._pending.loss = WholeBatchLoss([part for of_round in zip(*by_rank, strict=True) for part in of_round])

    @override
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if (whole := self._pending.loss) is None:
            return super().training_step(batch, batch_idx)
        rounds, own = self.trainer.accumulate_grad_batches, None
        number = batch_idx % rounds * self.trainer.world_size + self.trainer.global_rank
        if batch_idx % rounds == 0:
            # Each process has all samples here, so a BatchNorm in the loss is right as it is.
            with generators_restored(), self._ordered.statistics.ignoring_calls() if self._ordered else nullcontext():
                reseed(derive_seed(self._pending.seed, "whole batch", self.global_step))
                loss = whole.compute(self._losses_of)
            own = loss if number == 0 else None
        output = self.part_for(batch).output
        if self._has_row or self.global_step.bit_count() <= 1:
            whole.refuse_other_output(number, output)
        if self._has_row:
            self._transient.numbers.add(numbers_in(output))
        if (batch_idx + 1) % rounds == 0:
            self._pending.loss = None
            self._log_losses({name: value * self._passes for name, value in whole.losses.items()})
        return whole.carrying_gradient(number, output, own)

    def _losses_of(self, output: Any, rest: Any) -> dict[str, Tensor]:
        return self._with_total({name: term.value for name, term in self.terms_of(output, *rest, counts=False).items()})

    @override
    def _output_for(self, inputs: Any) -> Any:
        """Run an evaluation's batch through the model in micro-batches, if all of its inputs are rows of tensors."""
        if self.trainer.training or not self.loss_gets_whole_batch:
            return call_model(self.model, inputs)
        samples, size = samples_in(inputs), self._pending.micro_batch_size
        are_rows = all(isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == samples for leaf in tree_leaves(inputs))
        if not (0 < size < samples and are_rows):
            return call_model(self.model, inputs)
        starts = range(0, samples, size)
        outputs = [call_model(self.model, map_tensors(itemgetter(slice(at, at + size)), inputs)) for at in starts]
        return joined(outputs, [min(size, samples - at) for at in starts])
