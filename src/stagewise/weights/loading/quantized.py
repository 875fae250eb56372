"""Recognises quantized weights, whose stored numbers mean nothing without their scales.

Each library has its own rule for applying a scale, so Stagewise refuses such weights and does not guess.
"""

import re
from collections.abc import Collection, Mapping

from stagewise.errors import StagewiseError
from stagewise.tensor_files.stored_tensors import StoredTensor

_SCALE = re.compile(r"(^|[._])(scal(e|es|er|ing)|SCB|absmax|zero_points?|qzeros|quant_state)($|[._])")
_PACKED = ("qweight", "W_q", "weight_packed")
_WHOLE_NUMBERS = ("int8", "uint8")


def is_quantized_dtype(dtype: str) -> bool:
    """Whether quantized weights are stored in this type."""
    return dtype in _WHOLE_NUMBERS or dtype.startswith("float8")


def _layer(name: str) -> str:
    """The name up to and with its last dot."""
    return name[: name.rfind(".") + 1]


def scale_of(name: str, others: Collection[str]) -> str | None:
    """The entry among `others` that scales the tensor `name`."""
    beside = (other for other in others if other != name and _layer(name) in other)
    return next((other for other in beside if _SCALE.search(other)), None)


def refuse_quantized(weights: Mapping[str, StoredTensor], unused: Collection[str]) -> None:
    """`weights` are to become floats as they stand. `unused` names the source's entries that nothing takes."""
    scales = [name for name in unused if _SCALE.search(name)]
    if not scales:
        return
    for name, tensor in weights.items():
        is_packed = name.rpartition(".")[2] in _PACKED
        if (is_quantized_dtype(tensor.dtype) or is_packed) and (scale := scale_of(name, scales)):
            raise StagewiseError(
                f"is quantized: {name} is {tensor.dtype}, and has its true values only with {scale}. "
                "Use the original checkpoint, or dequantize this one with the library that wrote it."
            )


def packed_weights(source: Mapping[str, StoredTensor], unused: Collection[str]) -> dict[str, StoredTensor]:
    """Those that GPTQ and its kin store under a name of their own, in place of `weight`."""
    return {name: source[name] for name in unused if name.rpartition(".")[2] in _PACKED}
