"""Applies `fully_shard` so that the model's autograd graph stays the same as on one process.

FSDP inserts a node before each block's inputs, to learn when the block's backward pass is over. If several blocks read
an input, that would change the order in which its gradients are added. So FSDP sees only tokens, which are dummy
tensors: one made before the block runs, and one after. Autograd runs later nodes first, so it reaches each token just
in time, and on every rank, whatever the loss depends on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from stagewise.errors import StagewiseError
from stagewise.nested import tree_leaves
from stagewise.training.parallel.fsdp.call_order import CallOrder
from stagewise.training.parallel.fsdp.wrap_policy import indivisible
from stagewise.training.parallel.gradient_sums import add_in_order
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.parallel.sharded_tensors import is_sharded

OUTSIDE_ITS_BLOCK = (
    "Under fsdp, a block's weights are whole only while that block is called, but the model uses them elsewhere. "
    "Under trainer.shard, list only modules whose weights nothing else reads; with [] all are gathered together."
)
STALE_PARAMETER = (
    "Under fsdp, the model's parameters are replaced by shards, but the model still uses one that it has kept in a "
    "list or an attribute. Take it from its module each time, such as with self.parameters()."
)


class _Root(nn.Module):
    """Wraps the user's module, so that FSDP does not change its class. `forward` runs any function."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _Hidden:
    """Hides a value's tensors from FSDP."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _WithTokens(torch.autograd.Function):
    """The loss, with a backward pass that also reaches the tokens."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *tokens: Tensor) -> Tensor:
        context.count = len(tokens)
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *[gradient.new_zeros((), dtype=torch.float32)] * context.count


def _refusing(message: str) -> Callable[[Tensor], None]:
    def refuse(gradient: Tensor) -> None:
        raise StagewiseError(message)

    return refuse


def _needs_gradient(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(value))


class _Block:
    """One module that FSDP gathers, with hooks that run before and after FSDP's own."""

    def __init__(self, model: "ShardedModel", name: str, module: Any) -> None:
        self.model = model
        self.name = name
        self.module = module
        # The owner and name of each parameter that belongs to this block, and not to a nested block.
        self.slots = [
            (part, key)
            for part in module.modules()
            for key, parameter in part.named_parameters(recurse=False)
            if not is_sharded(parameter) and parameter not in model.kept_whole
        ]
        originals = self._parameters()
        module.register_forward_pre_hook(self._reveal_inputs, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._hide_output, with_kwargs=True)
        fully_shard(module, mesh=model.mesh, ignored_params=model.kept_whole)
        module.register_forward_pre_hook(self._hide_inputs, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._reveal_output)
        self.shards = self._parameters()
        for original, shard in zip(originals, self.shards, strict=True):
            vars(shard).update(vars(original))
            vars(original)["is_replaced"] = True
            if original.requires_grad:
                original.register_hook(_refusing(STALE_PARAMETER))
                shard.register_hook(_refusing(OUTSIDE_ITS_BLOCK))
        self.sum = ShardSum(self.shards, model.sum_settings)
        module.set_custom_reduce_scatter(self.sum)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_reduce_scatter_unused_params(True, recurse=False)
        self.gathered: dict[nn.Parameter, nn.Parameter] = {}  # the unsharded parameter of each shard
        self.first_token: Tensor | None = None  # of the running call
        self.has_first_token = False  # in this pass

    def _parameters(self) -> list[nn.Parameter]:
        return [getattr(part, key) for part, key in self.slots]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hide_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.name and not self.model.is_in_backward:
            self.model.call_order.note(self.name)
        if not self.model.uses_tokens:
            return None
        return (_Hidden((args, kwargs)), None if self.has_first_token else self.model.new_token()), {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _reveal_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        for shard, gathered in zip(self.shards, self._parameters(), strict=True):
            if gathered.requires_grad and shard not in self.gathered:
                self.gathered[shard] = gathered
                gathered.register_post_accumulate_grad_hook(lambda _, shard=shard: self.model.used.add(shard))
        if not self.model.uses_tokens:
            return None
        hidden, self.first_token = args
        return hidden.value

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hide_output(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not self.model.uses_tokens:
            return None
        first_token, self.first_token = self.first_token, None
        if self.name and not _needs_gradient([self.shards, args, kwargs, output]):
            return _Hidden(output), None
        if first_token is not None:
            self.model.tokens.append(first_token)
            self.has_first_token = True
        self.model.tokens.append(self.model.new_token().clone())
        return _Hidden(output), self.model.tokens[-1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _reveal_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return output[0].value if self.model.uses_tokens else None


class ShardedModel:
    """A module whose parameters are sharded. All ranks call each method together."""

    def __init__(
        self, module: nn.Module, blocks: dict[str, nn.Module], process_group: ProcessGroup, *, is_ordered: bool
    ) -> None:
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise StagewiseError(f"trainer.strategy: fsdp needs torch 2.13 or later; this is {torch.__version__}.")
        self.process_group = process_group
        self.mesh = init_device_mesh(process_group.accelerator, (process_group.size,))
        self.kept_whole = indivisible(module)
        self.sum_settings = SumSettings(is_ordered)
        self.call_order = CallOrder(process_group)
        self.training_calls: list[str] = []  # the blocks that the last training pass called
        self.tokens: list[Tensor] = []
        self.used: set[nn.Parameter] = set()  # the shards that got a gradient on this rank in this step
        self.is_training_pass = self.is_in_backward = False
        self.root: Any = _Root(module)
        innermost_first = sorted(blocks.items(), key=lambda item: -item[0].count("."))
        self.blocks = [_Block(self, name, block) for name, block in (*innermost_first, ("", self.root))]
        self.shards = list(dict.fromkeys(shard for block in self.blocks for shard in block.shards))

    @property
    def uses_tokens(self) -> bool:
        return self.is_training_pass and torch.is_grad_enabled()

    def new_token(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=self.process_group.accelerator, requires_grad=True)

    def run(self, function: Callable[[], Any]) -> Any:
        """Run a forward pass without a backward pass."""
        try:
            return self._pass(function, expected=[])
        finally:
            self.root.reset_iter_state()

    def forward_pass(self, function: Callable[[], Any]) -> Any:
        self.tokens = []
        for block in self.blocks:
            block.has_first_token = False
        self.is_training_pass = True
        try:
            output = self._pass(function, self.training_calls)
        finally:
            self.is_training_pass = False
        self.training_calls = self.call_order.calls
        return output

    def _pass(self, function: Callable[[], Any], expected: list[str]) -> Any:
        self.call_order.begin(expected)
        try:
            output = self.root(lambda: [function()])  # in a list, as a hook cannot return None
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise StagewiseError(OUTSIDE_ITS_BLOCK) from None
            raise
        self.call_order.end()
        return output[0]

    def backward_pass(self, loss: Tensor, backward: Callable[[Tensor], None], *, is_first: bool, is_last: bool) -> None:
        if is_sharded(loss):
            raise StagewiseError(OUTSIDE_ITS_BLOCK)
        if is_first:
            self.used = {shard for shard in self.shards if shard.grad is not None}
            for block in self.blocks:
                block.sum.forget_cleared_total()
        tokens, self.tokens = self.tokens, []
        self.is_in_backward = True
        try:
            backward(_WithTokens.apply(loss, *tokens))  # type: ignore[no-untyped-call]
        finally:
            self.is_in_backward = False
        if any(one.grad is not None for block in self.blocks for one in block.gathered.values()):
            raise StagewiseError(OUTSIDE_ITS_BLOCK)
        if is_last:
            self._drop_unused_gradients()

    def _drop_unused_gradients(self) -> None:
        """FSDP gives zeros to a parameter that no process has used. An optimizer would apply its weight decay."""
        counts = self.process_group.sum_numbers([shard in self.used for shard in self.shards])
        for shard, count in zip(self.shards, counts, strict=True):
            if not count:
                shard.grad = None


@dataclass
class SumSettings:
    """Settings that the sums of all blocks have in common."""

    is_ordered: bool
    rescales: Sequence[float] = field(default_factory=list)  # of this round; see `add_in_order`


class ShardSum:
    """A block's reduce-scatter. FSDP makes the gradients views of the output, so that is the running total."""

    def __init__(self, parameters: list[nn.Parameter], settings: SumSettings) -> None:
        self.parameters = parameters
        self.settings = settings
        self.total: Tensor | None = None

    def forget_cleared_total(self) -> None:
        if all(parameter.grad is None for parameter in self.parameters):
            self.total = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self.forget_cleared_total()
        total, rescales = self.total, self.settings.rescales
        if total is not None and total.shape != output_tensor.shape:  # the trainable parameters have changed
            total = None
        if self.settings.is_ordered:
            received = torch.empty_like(input_tensor)
            distributed.all_to_all_single(received, input_tensor, group=group)
            output_tensor.copy_(add_in_order(total, received.view(group.size(), -1), rescales))
        else:
            if (later := math.prod(rescales[group.rank() + 1 :])) != 1:
                input_tensor.mul_(later)
            distributed.reduce_scatter(output_tensor, list(input_tensor.chunk(group.size())), group=group)
            if total is not None:
                output_tensor.add_(total, alpha=math.prod(rescales))
        self.total = output_tensor
        for parameter in self.parameters:  # or FSDP would add the new total to the old one
            parameter.grad = None
