"""Decides which float types a model with parts of Hugging Face's has.

`from_pretrained` gives the type that the files were stored in, mostly bfloat16. Small updates vanish in that.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.weights.loading.adapter_folders import is_pretrained

log = logging.getLogger(__name__)

_16_BITS = (torch.bfloat16, torch.float16)


def has_32_bit_weights(precision: str) -> bool:
    return precision == "32-true" or precision.endswith("-mixed")


def narrow_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name, the weights of 16 bits; none for a model without such parts, whose own code has chosen its types."""
    found = {name: one for name, one in model.named_parameters(remove_duplicate=False) if one.dtype in _16_BITS}
    return found if found and any(map(is_pretrained, model.modules())) else {}


def widen(model: nn.Module) -> None:
    """Give the whole model 32 bits, as layers of different types cannot feed each other."""
    if narrow_weights(model):
        log.info("The model is built with weights of 16 bits, and gets 32. To train in 16, set precision: bf16-true.")
        model._apply(lambda tensor: tensor.float() if tensor.dtype in _16_BITS else tensor)  # noqa: SLF001


@contextmanager
def widening_to_fit(*models: nn.Module) -> Iterator[None]:
    """In here, each model is widened before its `load_state_dict` would round a weight to 16 bits."""

    def before_load(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        given = [state.get(prefix + name) for name in narrow_weights(model)]
        if any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in given):
            widen(model)

    with ExitStack() as hooks:
        for model in filter(narrow_weights, models):
            hooks.enter_context(model.register_load_state_dict_pre_hook(before_load))
        yield


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert each tensor as `Module.to` does. Those that `from_pretrained` would leave in 32 bits stay so."""
    dtype = convert(torch.zeros(0, dtype=torch.float32)).dtype
    parts = filter(is_pretrained, model.modules()) if dtype in _16_BITS else ()
    kept = {id(tensor): tensor for part in parts for tensor in _kept_in_32_bits(part, dtype)}

    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(convert(tensor).device) if id(tensor) in kept else convert(tensor)

    model._apply(converted)  # noqa: SLF001


def _kept_in_32_bits(part: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    """Rotary frequencies, which large positions multiply, and the modules that the model's class names."""
    patterns = list(getattr(part, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(part, "_keep_in_fp32_modules", None) or ()
    was_built_narrow = getattr(part, "dtype", None) in _16_BITS  # then a buffer of 32 bits has them on purpose
    for name, tensor in (*part.named_parameters(), *part.named_buffers()):
        is_exact_buffer = not isinstance(tensor, nn.Parameter) and (was_built_narrow or "freq" in name)
        is_named = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
        if tensor.dtype == torch.float32 and (is_exact_buffer or is_named):
            yield tensor
