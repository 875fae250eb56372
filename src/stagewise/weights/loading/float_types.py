"""Chooses the dtypes of a model that contains Hugging Face models.

`from_pretrained` keeps the files' dtype, usually bfloat16, in which small updates are rounded away.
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
    """Return the 16-bit weights by name; none without a Hugging Face part, as the user then chose the dtypes."""
    found = {name: one for name, one in model.named_parameters(remove_duplicate=False) if one.dtype in _16_BITS}
    return found if found and any(map(is_pretrained, model.modules())) else {}


def widen(model: nn.Module) -> None:
    """Cast the whole model to float32, as layers of different dtypes cannot feed each other."""
    if narrow_weights(model):
        log.info("The model has 16-bit weights, and is cast to 32 bits. To train in 16, set precision: bf16-true.")
        model._apply(lambda tensor: tensor.float() if tensor.dtype in _16_BITS else tensor)  # noqa: SLF001


@contextmanager
def widening_to_fit(*models: nn.Module) -> Iterator[None]:
    """Context that casts a model to float32 before its `load_state_dict` would round a weight to 16 bits."""

    def before_load(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        given = [state.get(prefix + name) for name in narrow_weights(model)]
        if any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in given):
            widen(model)

    with ExitStack() as hooks:
        for model in filter(narrow_weights, models):
            hooks.enter_context(model.register_load_state_dict_pre_hook(before_load))
        yield


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert each tensor as `Module.to` does, but keep float32 where `from_pretrained` would."""
    dtype = convert(torch.zeros(0, dtype=torch.float32)).dtype
    parts = filter(is_pretrained, model.modules()) if dtype in _16_BITS else ()
    kept = {id(tensor): tensor for part in parts for tensor in _kept_in_32_bits(part, dtype)}

    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(convert(tensor).device) if id(tensor) in kept else convert(tensor)

    model._apply(converted)  # noqa: SLF001


def _kept_in_32_bits(part: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the rotary frequencies, whose error grows with the position, and what the model's class keeps in fp32."""
    patterns = list(getattr(part, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(part, "_keep_in_fp32_modules", None) or ()
    was_built_narrow = getattr(part, "dtype", None) in _16_BITS  # then a float32 buffer is deliberate
    for name, tensor in (*part.named_parameters(), *part.named_buffers()):
        is_exact_buffer = not isinstance(tensor, nn.Parameter) and (was_built_narrow or "freq" in name)
        is_named = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
        if tensor.dtype == torch.float32 and (is_exact_buffer or is_named):
            yield tensor
