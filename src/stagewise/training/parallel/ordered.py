"""Trains on several processes with results bit-identical to one. A round is one micro-batch on each process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from typing_extensions import override

from stagewise.data.seeds import GeneratorStates
from stagewise.errors import StagewiseError, some_of
from stagewise.patches import of_lightning
from stagewise.training.parallel.buckets import OrderedBuckets, sparse_parameters
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.running_statistics import RunningStatistics, copy_from_rank_zero

NOT_BIT_IDENTICAL = "Results may not be bit-identical on a different number of processes"


class OrderedStrategy(DDPStrategy):
    """Lightning's strategy for several processes, with the ordered sum in the place of PyTorch's DDP."""

    gradients: OrderedBuckets  # these two from `configure_ddp` on
    statistics: RunningStatistics
    overlaps = True  # whether buckets are sent during the backward pass

    def __init__(self, process_group: ProcessGroup, *, has_user_hooks: bool) -> None:
        """`has_user_hooks` says whether any user code runs around the forward pass."""
        super().__init__()
        self.process_group = process_group
        self.has_user_hooks = has_user_hooks
        self.is_first_round = self.is_last_round = True
        self.rescales: Sequence[float] = []  # see `add_in_order`; the shared module sets them for its round
        self.rounds = 0
        self.skips_micro_batch = False

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def whole_parameters(self) -> Iterator[nn.Parameter]:
        """Return the parameters that are not sharded."""
        return self.module.parameters()

    def run_model(self, function: Callable[[], Any]) -> Any:
        """Call a function that uses the model's weights, outside of a step. All processes do so together."""
        return function()

    def rounding_differences(self) -> Iterator[str]:
        """Yield this strategy's reasons why a different number of processes would round differently."""
        yield from ()

    def refuse_lazy_parameters(self) -> None:
        if lazy := [name for name, parameter in self.module.named_parameters() if is_lazy(parameter)]:
            raise StagewiseError(
                f"{some_of(lazy, 4)} has no shape until the first step, so several processes cannot agree on its "
                "values. Give the layer its sizes, or call it once in the model's constructor."
            )

    @override
    def configure_ddp(self) -> None:
        self.refuse_lazy_parameters()
        for parameter in self.whole_parameters():
            copy_from_rank_zero([parameter])
        copy_from_rank_zero(list(self.module.buffers()))
        sparse = sparse_parameters(self.module)
        self.gradients = OrderedBuckets(self.whole_parameters, sparse, self.process_group, overlaps=self.overlaps)
        self.statistics = RunningStatistics(self.module, self.process_group)

    def begin_round(self, *, is_first: bool, is_last: bool) -> None:
        """Call this before any hook of a micro-batch."""
        self.is_first_round, self.is_last_round = is_first, is_last
        self.rounds += 1
        if not is_first:
            self.gradients.clear_sent()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.rescales = [1.0] * self.process_group.size
        if self.is_first_round:  # as DDP does, so that rank 0's checkpoint holds every rank's buffers
            statistics = set(self.statistics.buffers())
            copy_from_rank_zero([buffer for buffer in self.module.buffers() if buffer not in statistics])
        with self.statistics.recording():
            output = self.forward_pass(lambda: super(OrderedStrategy, self).training_step(*args, **kwargs))
        if not self.module.automatic_optimization:
            self.statistics.update_in_rank_order()
        self.skips_micro_batch = output is None and self.module.automatic_optimization
        return self.loss_without_gradients() if self.skips_micro_batch else output

    def loss_without_gradients(self) -> Tensor:
        """Return a dummy loss for a step that returned None, as its rank must still take part in the sum."""
        return torch.zeros((), device=self.root_device, requires_grad=True)

    def forward_pass(self, function: Callable[[], Any]) -> Any:
        return function()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.module.automatic_optimization:
            with self.statistics.recording():  # the user's own checkpointing runs layers again
                loss = super().backward(closure_loss, optimizer, *args, **kwargs)
            self.statistics.update_in_rank_order()
            if self.is_last_round and self._may_draw_after_backward():
                self._take_last_ranks_generators()
            return loss
        return super().backward(closure_loss / self.process_group.size, optimizer, *args, **kwargs)

    @override
    def setup_precision_plugin(self) -> None:
        """Sum within the plugin's backward pass, so that `on_after_backward` sees the sum."""
        super().setup_precision_plugin()

        def backward(plain_backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
            self.backward_pass(loss, lambda prepared: plain_backward(prepared, *args, **kwargs))

        of_lightning.wrap_backward(self.precision_plugin, backward)

    def backward_pass(self, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        if self.is_first_round:
            self.gradients.begin_step()
        with self.gradients.summing(self.rescales, is_last=self.is_last_round):
            backward(loss)

    def _may_draw_after_backward(self) -> bool:
        optimizers = [getattr(optimizer, "optim", optimizer) for optimizer in self.optimizers]
        return self.has_user_hooks or not all(type(one).__module__.startswith("torch.optim") for one in optimizers)

    def _take_last_ranks_generators(self) -> None:
        """Copy the last rank's generators, so that noise from an optimizer or hook is the same as on one process."""
        self.process_group.from_rank(self.process_group.size - 1, GeneratorStates.now).restore()
