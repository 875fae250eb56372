"""`trainer.strategy: zero`: each process keeps the optimizer's state for its shard of the parameters."""

import inspect
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from stagewise.nested import tree_map
from stagewise.tensor_files.reading import LazyTensor
from stagewise.training.parallel.ordered import OrderedStrategy


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """PyTorch's ZeRO with a plain optimizer's state dict, so that a checkpoint fits any strategy and process count."""

    @classmethod
    def like(cls, optimizer: Optimizer) -> "ShardedOptimizer":
        accepted = inspect.signature(type(optimizer)).parameters
        defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
        return cls([dict(group) for group in optimizer.param_groups], type(optimizer), **defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Read and load only this rank's shard. PyTorch's own method would keep a second copy of it."""
        Optimizer.load_state_dict(self, {**state_dict, "state": {}})
        numbers = {
            parameter: number
            for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True)
            for parameter, number in zip(group["params"], saved["params"], strict=True)
        }
        shard = [numbers[parameter] for group in self.optim.param_groups for parameter in group["params"]]
        state = {
            local: state_dict["state"][number] for local, number in enumerate(shard) if number in state_dict["state"]
        }
        read = tree_map(lambda value: value.read() if isinstance(value, LazyTensor) else value, state)
        self._sync_param_groups(self.param_groups, self.optim.param_groups)  # type: ignore[attr-defined]
        self.optim.load_state_dict({**self.optim.state_dict(), "state": read})

    def own_state_dict(self) -> dict[str, Any]:
        """Return the plain optimizer's state dict with only this rank's shard of the state. Needs no communication."""
        saved = Optimizer.state_dict(self)
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        pairs = zip(numbers, parameters, strict=True)
        return {**saved, "state": {number: self.optim.state[one] for number, one in pairs if one in self.optim.state}}


class ZeroStrategy(DDPStrategy):
    """DDP, with each optimizer replaced by a sharded one."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        sharded = {id(optimizer): ShardedOptimizer.like(optimizer) for optimizer in self.optimizers}
        waiting: list[Any] = [config.scheduler for config in self.lr_scheduler_configs]
        while waiting:
            scheduler = waiting.pop()
            waiting += getattr(scheduler, "_schedulers", ())  # the parts of a chained one
            scheduler.optimizer = sharded[id(scheduler.optimizer)]
        self.optimizers = list(sharded.values())


class OrderedZeroStrategy(OrderedStrategy, ZeroStrategy):
    """ZeRO with the ordered sum."""
