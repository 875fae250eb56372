"""The loss of a whole batch, in the memory of one micro-batch. For losses that compare samples with each other.

All micro-batches first run without a graph. The loss and its gradient are taken on all their outputs. Each micro-batch
then runs again with the same seed, and carries its part of that gradient back (Gao et al., 2021).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from stagewise.errors import StagewiseError


@dataclass(frozen=True)
class Part:
    """What one micro-batch gives the loss."""

    output: Any
    rest: Any  # the target, and the samples' weights
    samples: int


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(value, Tensor, found.append, allow_frozen=True)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return apply_to_collection(value, Tensor, function, allow_frozen=True)


def joined_part(parts: Sequence[Part]) -> Part:
    samples = [part.samples for part in parts]
    return Part(
        joined([part.output for part in parts], samples), joined([part.rest for part in parts], samples), sum(samples)
    )


def joined(values: Sequence[Any], samples: Sequence[int]) -> Any:
    """Join the micro-batches' tensors and lists of text along their samples. A single number is averaged."""
    columns = iter(zip(*map(_columns_in, values), strict=True))
    forms = [_map_columns(lambda _: None, value) for value in values]
    if any(form != forms[0] for form in forms):
        raise refusal(
            "its outputs or targets differ between micro-batches in more than tensors and lists of text",
            "Turn other values into tensors, and use no batch transform that mixes targets",
        )
    return _map_columns(lambda _: _joined_column(next(columns), samples), values[0])


class _Texts(type):
    """`isinstance(value, _TextList)` recognizes what PyTorch's collator makes of each sample's text."""

    def __instancecheck__(cls, value: Any) -> bool:
        return type(value) in (list, tuple) and bool(value) and all(isinstance(item, str) for item in value)


class _TextList(metaclass=_Texts):
    pass


def _map_columns(function: Callable[[Any], Any], value: Any) -> Any:
    return apply_to_collection(value, (Tensor, _TextList), function, allow_frozen=True)


def _columns_in(value: Any) -> list[Any]:
    found: list[Any] = []
    _map_columns(found.append, value)
    return found


def _joined_column(parts: Sequence[Any], samples: Sequence[int]) -> Any:
    if isinstance(parts[0], Tensor):
        return _joined_tensor(parts, samples)
    if any(len(part) != count for part, count in zip(parts, samples, strict=True)) and len({*map(tuple, parts)}) == 1:
        return parts[0]  # such as the names of the classes
    return type(parts[0])(text for part in parts for text in part)


def _joined_tensor(parts: Sequence[Tensor], samples: Sequence[int]) -> Tensor:
    has_rows = all(part.ndim and len(part) == count for part, count in zip(parts, samples, strict=True))
    if has_rows and all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(list(parts))
    is_number = all(not part.ndim and part.is_floating_point() for part in parts)
    if is_number or (not has_rows and all(torch.equal(part, parts[0]) for part in parts)):
        return torch.stack(list(parts)).mean(0) if parts[0].is_floating_point() else parts[0]
    shapes = " and ".join(dict.fromkeys(str(list(part.shape)) for part in parts))
    raise refusal(
        f"tensors of shape {shapes} from micro-batches of {samples[0]} samples cannot be joined",
        "Give each output and target one row for each sample, and pad the other dimensions to a fixed size",
    )


def refusal(problem: str, remedy: str) -> StagewiseError:
    return StagewiseError(
        f"The loss needs the outputs of the whole batch, but {problem}. {remedy}. If the loss is a mean over tokens "
        "or other items, return their count beside it instead. To give it one micro-batch at a time, set "
        "loader.whole_batch_loss: false."
    )


class WholeBatchLoss:
    """The loss of one step. Each process has all micro-batches' outputs, in the order of one process."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.losses: dict[str, Tensor] = {}
        self.gradients: list[list[Tensor | None]] = []  # by micro-batch, of each tensor in its output

    def compute(self, losses_of: Callable[[Any, Any], dict[str, Tensor]]) -> Tensor:
        """Take the loss and its gradients. The returned loss still leads to the loss's own parameters."""

        def as_leaf(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            # Under autocast, small gradients would be lost in 16 bits, as no scaler has multiplied them yet.
            is_mixed = torch.is_autocast_enabled(tensor.device.type) and tensor.element_size() < 4
            return (tensor.float() if is_mixed else tensor).detach().requires_grad_()

        outputs, samples = (
            [map_tensors(as_leaf, part.output) for part in self.parts],
            [part.samples for part in self.parts],
        )
        losses = losses_of(joined(outputs, samples), joined([part.rest for part in self.parts], samples))
        tensors = [tensors_in(output) for output in outputs]
        leaves = [tensor for of_part in tensors for tensor in of_part if tensor.requires_grad]
        found = iter(torch.autograd.grad(losses["loss"], leaves, retain_graph=True, allow_unused=True))
        self.gradients = [[next(found) if tensor.requires_grad else None for tensor in of_part] for of_part in tensors]
        self.losses = {name: value.detach().float() for name, value in losses.items()}
        return losses["loss"]

    def carrying_gradient(self, number: int, output: Any, own: Tensor | None) -> Tensor:
        """Return the step's loss, with the gradient of this micro-batch's part. One micro-batch also takes `own`."""
        pairs = zip(tensors_in(output), self.gradients[number], strict=True)
        terms = [(tensor * gradient).sum() for tensor, gradient in pairs if gradient is not None]
        total = sum([*terms, *([] if own is None else [own])], torch.zeros_like(self.losses["loss"]))
        return self.losses["loss"] + len(self.parts) * (total - total.detach())  # Lightning divides by that number

    def refuse_other_output(self, number: int, output: Any) -> None:
        """Raise unless the second pass has repeated the first. On a GPU, this waits for the device."""
        for first, second in zip(tensors_in(self.parts[number].output), tensors_in(output), strict=True):
            rounding = 5e-2 if first.element_size() < 4 else 1e-3
            if first.is_floating_point() and (second - first).float().norm() > rounding * first.float().norm():
                raise refusal(
                    "each micro-batch must run twice for that, and the model's second output differs",
                    "Let no batch hook change the model or the batch; use `ramps` or `batch_transforms` instead",
                )
