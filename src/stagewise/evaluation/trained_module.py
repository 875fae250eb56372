"""A finished stage's model as a part of another model, such as a teacher or a reference model."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn

from stagewise.evaluation.trained_model import load
from stagewise.training.lightning.caches import turn_caches_off
from stagewise.training.lightning.transfers import follow_conversion
from stagewise.weights.loading.float_types import convert_tensors


class _Held:
    """Holds the model where neither PyTorch's walk over submodules nor the search for state to save finds it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model


class Trained(nn.Module):
    """Calls the model of a stage's folder. It is frozen, always in eval mode, and in no checkpoint or export.

    It follows its owner to a device or a dtype, and has the model's other methods and attributes. Gradients pass
    through it to its inputs.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self.folder = str(folder)
        self._held = _Held(load(folder).requires_grad_(False))
        self.training = False
        turn_caches_off(self._held.model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._held.model(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call."""
        convert_tensors(self._held.model, fn)
        follow_conversion(self._held.model, fn)
        return self

    # An owner gathers its tensors from each module's own tables, and so does not see what these two give.

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        return self._held.model.named_parameters(prefix, recurse, remove_duplicate) if recurse else iter(())

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._held.model.named_buffers(prefix, recurse, remove_duplicate) if recurse else iter(())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_held" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._held.model, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It never changes, so copies of its owner can share it, as can saved hyperparameters."""
        return self

    def extra_repr(self) -> str:
        return self.folder
