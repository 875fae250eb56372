"""Gives the metrics of a causal model each position's logits with the label that they predict, which is the next."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def predicts_next_label(model: nn.Module, logits: Any, labels: Any, loss_targets: Sequence[Tensor]) -> bool:
    """Judged by what the model's cross-entropy was given. Classes of one name differ in that."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return False
    if labels.ndim != 2 or labels.is_floating_point() or logits.shape[:-1] != labels.shape:
        return False
    following = labels[:, 1:]
    for target in loss_targets:
        if target.numel() == following.numel() and torch.equal(target.reshape_as(following), following):
            return True
        if target.numel() == labels.numel():
            if torch.equal(target.reshape_as(labels), labels):
                return False
            if torch.equal(target.reshape_as(labels)[:, :-1], following):  # and one more, which is ignored
                return True
    return any(map(_is_causal, model.modules()))  # its loss is a fused kernel, or picks some positions first


def _is_causal(part: Any) -> bool:
    generates = hasattr(type(part), "can_generate") and part.can_generate()
    return bool(generates and not part.config.is_encoder_decoder)


def shifts_by_itself(metric: Any, logits: Tensor, labels: Tensor) -> bool:
    """Whether a metric of the user's own drops the first label, as one for Hugging Face's Trainer must."""
    if type(metric).__module__.startswith("torchmetrics."):
        return False
    watch = _FirstLabelDropped(labels[:1].clone())
    with suppress(Exception):  # its real call will tell
        trial = copy.deepcopy(metric)
        with watch:
            getattr(trial, "update", trial)(logits[:1].clone(), watch.labels)
    return watch.was_seen


class _FirstLabelDropped(TorchFunctionMode):
    """Sees whether any operation gives the labels from the second on."""

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.labels = labels
        self.was_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source = args[0] if args else None
        if isinstance(source, Tensor) and not source.is_floating_point() and source.numel() >= self.labels.numel():
            if func is Tensor.__getitem__:
                last = args[1][-1] if isinstance(args[1], tuple) else args[1]
                self.was_seen |= isinstance(last, slice) and isinstance(last.start, int) and last.start == 1
            self.was_seen |= func in (torch.roll, Tensor.roll)
        return func(*args, **(kwargs or {}))
