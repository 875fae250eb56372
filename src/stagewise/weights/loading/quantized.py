"""Recognises quantized weights, whose stored numbers mean nothing without their scales.

Each library has its own rule for applying a scale, so Stagewise refuses such weights and does not guess.
"""

import re
from collections.abc import Collection, Mapping

from stagewise.errors import StagewiseError
from stagewise.tensor_files.stored_tensors import StoredTensor

_SCALE = re.compile(r"(^|[._])(scal(e|es|er|ing)|SCB|absmax|zero_points?|qzeros|quant_state)($|[._])")
_PACKED = ("qweight", "W_q", "weight_packed")
_INTEGER_DTYPES = ("int8", "uint8")


def is_quantized_dtype(dtype: str) -> bool:
    """Whether quantized weights are stored in this type."""
    return dtype in _INTEGER_DTYPES or dtype.startswith("float8")


def _layer(name: str) -> str:
    """Return the name up to and including its last dot."""
    return name[: name.rfind(".") + 1]


def scale_of(name: str, others: Collection[str]) -> str | None:
    """The entry among `others` that scales the tensor `name`."""
    beside = (other for other in others if other != name and _layer(name) in other)
    return next((other for other in beside if _SCALE.search(other)), None)


def refuse_quantized(weights: Mapping[str, StoredTensor], unused: Collection[str]) -> None:
    """Raise if `weights`, about to be cast to float, have scales among `unused`, the entries that are not loaded."""
    scales = [name for name in unused if _SCALE.search(name)]
    if not scales:
        return
    for name, tensor in weights.items():
        is_packed = name.rpartition(".")[2] in _PACKED
        if (is_quantized_dtype(tensor.dtype) or is_packed) and (scale := scale_of(name, scales)):
            raise StagewiseError(
                f"is quantized: {name} is {tensor.dtype}, and must be scaled by {scale}. "
                "Use the original checkpoint, or dequantize this one with the library that wrote it."
            )


def packed_weights(source: Mapping[str, StoredTensor], unused: Collection[str]) -> dict[str, StoredTensor]:
    """Return the packed weights that GPTQ and similar libraries store in place of `weight`."""
    return {name: source[name] for name in unused if name.rpartition(".")[2] in _PACKED}
