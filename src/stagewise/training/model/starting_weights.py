"""The model as its stage began, for an objective that keeps the model close to that."""

from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.training.parallel.sharded_tensors import is_sharded


class _Held:
    """Hides the tensors from the search for state to save, and from the broadcast of buffers before each step."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}


class StartingWeights(nn.Module):
    """Keeps a copy of only the trainable weights, so with an adapter the base model is in memory once.

    Make it a submodule of the objective. It is filled when the stage begins, and is part of each checkpoint.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held = _Held()

    def take(self, model: nn.Module) -> None:
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if any(map(is_sharded, model.parameters())):
            raise StagewiseError(
                "Under fsdp, the objective cannot keep the weights that the stage began with. Give it a `reference`, "
                "such as stagewise.Trained of the parent stage, or use trainer.strategy: zero."
            )
        self._held.tensors = {name: weight.detach().clone() for name, weight in trainable.items()}

    @torch.no_grad()
    def forward(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Call the model with those weights."""
        held = self._held
        held.tensors = {name: tensor.to(model.get_parameter(name)) for name, tensor in held.tensors.items()}
        return torch.func.functional_call(model, held.tensors, args, kwargs)

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self._held.tensors)

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self._held.tensors = {name: tensor.clone() for name, tensor in state.items()}
