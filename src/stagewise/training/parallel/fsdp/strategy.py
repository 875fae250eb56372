"""Lightning's strategy for a sharded model, and what its optimizers and its clipping need."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging, WeightAveraging
from torch import Tensor, distributed, nn, optim
from torch.distributed.tensor.experimental import implicit_replication
from typing_extensions import override

from stagewise.errors import StagewiseError
from stagewise.nested import tree_map
from stagewise.patches import of_lightning, of_torch
from stagewise.tensor_files.reading import LazyTensor
from stagewise.training.parallel.fsdp.shard_guard import refuse_partial_numbers
from stagewise.training.parallel.fsdp.sharded_model import STALE_PARAMETER, ShardedModel
from stagewise.training.parallel.ordered import OrderedStrategy
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.sharded_tensors import is_sharded, local, sharded_like, total_norm

# These give an element the same bits wherever it is in a tensor.
_EXACT_OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.RAdam, optim.NAdam)
_HOOKS_ON_GRADIENTS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step")


class ShardedStrategy(OrderedStrategy):
    """`shard` must be called once the model has its weights, and before Lightning builds the optimizers."""

    sharded: ShardedModel
    overlaps = False  # a bucket that is ready later on one rank would interleave with FSDP's collectives

    def __init__(self, process_group: ProcessGroup, *, has_user_hooks: bool, is_ordered: bool) -> None:
        super().__init__(process_group, has_user_hooks=has_user_hooks)
        self.is_ordered = is_ordered

    def shard(self, blocks: dict[str, nn.Module]) -> None:
        if not self.module.automatic_optimization:
            raise StagewiseError("fsdp cannot shard a module with manual optimization. Use trainer.strategy: zero.")
        for callback in self.module.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Checkpoint | StochasticWeightAveraging | WeightAveraging):
                instead = "`checkpoint`" if isinstance(callback, Checkpoint) else "`ema`"
                raise StagewiseError(
                    f"{type(callback).__name__} needs the whole model, which no process has under fsdp. "
                    f"Use the section {instead} instead, or trainer.strategy: zero."
                )
        self.refuse_lazy_parameters()
        self.sharded = ShardedModel(self.module, blocks, self.process_group, is_ordered=self.is_ordered)
        self.module.register_load_state_dict_pre_hook(_shard_weights)

    @override
    def whole_parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for parameter in self.module.parameters() if parameter in self.sharded.kept_whole)

    @override
    def run_model(self, function: Callable[[], Any]) -> Any:
        return self.sharded.run(function)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_model(lambda: super(ShardedStrategy, self).validation_step(*args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_model(lambda: super(ShardedStrategy, self).test_step(*args, **kwargs))

    @override
    def setup(self, trainer: Trainer) -> None:
        """For an evaluation, Lightning's would broadcast rank 0's shards."""
        if trainer.training:
            refuse_partial_numbers()
            super().setup(trainer)
        else:
            self.model_to_device()

    @override
    def forward_pass(self, function: Callable[[], Any]) -> Any:
        return self.sharded.forward_pass(function)

    @override
    def loss_without_gradients(self) -> Tensor:
        raise StagewiseError(
            "training_step has returned None, but under fsdp each process must run each backward pass. Return a loss "
            "that is multiplied by zero, or use trainer.strategy: zero."
        )

    @override
    def backward_pass(self, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        def sharded_backward(loss: Tensor) -> None:
            self.sharded.backward_pass(loss, backward, is_first=self.is_first_round, is_last=self.is_last_round)

        self.sharded.sum_settings.rescales = self.rescales
        super().backward_pass(loss, sharded_backward)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            if any(hasattr(one, "is_replaced") for group in optimizer.param_groups for one in group["params"]):
                raise StagewiseError(STALE_PARAMETER)
            optimizer.register_load_state_dict_pre_hook(_shard_optimizer_state)

    @override
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """After the closure, allow operations that mix sharded and unsharded tensors."""
        with ExitStack() as mixing:

            def closure_then_mix() -> Any:
                loss = closure()
                mixing.enter_context(implicit_replication())
                return loss

            try:
                return super().optimizer_step(optimizer, closure_then_mix, *args, **kwargs)
            finally:  # also if that is why the step failed
                if self.rounds == self.module.trainer.accumulate_grad_batches:
                    for stepped in self.optimizers:
                        _refuse_mismatched_state_shapes(stepped)

    @override
    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        of_lightning.replace_clipping(self.precision_plugin, self._clip_by_norm, _clip_by_value)
        if scaler := getattr(self.precision_plugin, "scaler", None):
            of_torch.wrap_unscaling(scaler, _unscale_shards)

    @torch.no_grad()
    def _clip_by_norm(self, optimizer: optim.Optimizer, limit: float) -> None:
        if gradients := _gradients(optimizer):
            factor = (limit / (total_norm(gradients, exact=self.is_ordered) + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_([local(gradient) for gradient in gradients], factor)

    @override
    def rounding_differences(self) -> Iterator[str]:
        for optimizer in self.optimizers:
            name = type(optimizer).__name__
            if any(group.get("fused") for group in optimizer.param_groups):
                yield f"a fused {name} rounds differently on shards than on whole tensors. Leave out `fused`."
            elif type(optimizer) not in _EXACT_OPTIMIZERS:
                yield f"{name} may round differently on shards than on whole tensors."
        if any(shard.requires_grad and shard.element_size() < 4 for shard in self.sharded.shards):
            yield "16-bit weights round differently in shards. Use mixed precision."
        if hooks := [hook for hook in _HOOKS_ON_GRADIENTS if _defines(self.module, hook)]:
            yield f"if {hooks[0]} sums over weights or gradients, their shards round differently."


def _defines(module: LightningModule, hook: str) -> bool:
    return getattr(type(module), hook) is not getattr(LightningModule, hook)


def _gradients(optimizer: optim.Optimizer) -> list[Tensor]:
    return [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]


def _unscale_shards(unscale: Any, optimizer: optim.Optimizer, *args: Any) -> Any:
    """Unscale local tensors, as the scaler cannot mix sharded and whole ones. Any rank's overflow skips the step."""
    owners = [local(gradient) for gradient in _gradients(optimizer)]
    for owner in owners:
        owner.grad = owner.detach()
    overflows = unscale(SimpleNamespace(param_groups=[{"params": owners}]), *args)
    for overflow in overflows.values():
        distributed.all_reduce(overflow, distributed.ReduceOp.MAX)
    return overflows


def _clip_by_value(optimizer: optim.Optimizer, limit: float) -> None:
    for gradient in _gradients(optimizer):
        local(gradient).clamp_(-limit, limit)


def _refuse_mismatched_state_shapes(optimizer: optim.Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if is_sharded(value) and value.ndim and value.shape != parameter.shape:
                raise StagewiseError(
                    f"{type(optimizer).__name__}'s {key} differs in shape from its parameter, so fsdp cannot shard "
                    "it. Use trainer.strategy: zero."
                )


def _shard_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Shard the whole tensors in a state dict, as a pre-hook of `load_state_dict`."""
    for name, parameter in module.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if isinstance(value := state.get(name), Tensor) and value.shape == parameter.shape:
            state[name] = sharded_like(parameter, value)


def _shard_optimizer_state(optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Shard an optimizer's state dict before it is loaded. Only this rank's rows are read from the file."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = dict(zip(numbers, (one for group in optimizer.param_groups for one in group["params"]), strict=False))

    def divided(parameter: Any, value: Any) -> Any:
        if isinstance(value, Tensor) and is_sharded(parameter) and value.shape == parameter.shape:
            return sharded_like(parameter, value)
        return value.read() if isinstance(value, LazyTensor) else value

    state = {key: tree_map(partial(divided, parameters.get(key)), value) for key, value in saved["state"].items()}
    return {**saved, "state": state}
