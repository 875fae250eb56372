"""Describes tensors that are still in their file. Describing and copying them needs no torch."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from stagewise.errors import StagewiseError


class UnreadableCheckpoint(StagewiseError):
    """A file that is not a complete, valid checkpoint."""


class Dtype(NamedTuple):
    size: int
    code: str | None  # in safetensors
    storage: str | None  # PyTorch's storage class


DTYPES = {
    "float64": Dtype(8, "F64", "DoubleStorage"),
    "float32": Dtype(4, "F32", "FloatStorage"),
    "float16": Dtype(2, "F16", "HalfStorage"),
    "bfloat16": Dtype(2, "BF16", "BFloat16Storage"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3", None),
    "float8_e5m2": Dtype(1, "F8_E5M2", None),
    "float8_e4m3fnuz": Dtype(1, "F8_E4M3FNUZ", None),
    "float8_e5m2fnuz": Dtype(1, "F8_E5M2FNUZ", None),
    "float8_e8m0fnu": Dtype(1, "F8_E8M0", None),
    "complex64": Dtype(8, "C64", "ComplexFloatStorage"),
    "complex128": Dtype(16, None, "ComplexDoubleStorage"),
    "int64": Dtype(8, "I64", "LongStorage"),
    "int32": Dtype(4, "I32", "IntStorage"),
    "int16": Dtype(2, "I16", "ShortStorage"),
    "int8": Dtype(1, "I8", "CharStorage"),
    "uint64": Dtype(8, "U64", None),
    "uint32": Dtype(4, "U32", None),
    "uint16": Dtype(2, "U16", None),
    "uint8": Dtype(1, "U8", "ByteStorage"),
    "bool": Dtype(1, "BOOL", "BoolStorage"),
}


@dataclass(eq=False)
class Blob:
    """A byte range in a file, or a compressed member of a zip archive."""

    path: Path
    start: int
    size: int
    member: str | None = None

    @contextmanager
    def opened(self, offset: int) -> Iterator[IO[bytes]]:
        if self.member is None:
            with self.path.open("rb") as file:
                file.seek(self.start + offset)
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                member.seek(offset)
                yield member


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's location and layout in a file. Tied weights compare equal."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...] = ()
    offset: int = 0  # in elements
    blob: Blob | None = None
    chunks: tuple[tuple[tuple[int, ...], "StoredTensor"], ...] = ()  # without a blob: each part, and where it starts
    flips: tuple[str, ...] = ()  # "conj" and "neg", which PyTorch applies lazily

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * DTYPES[self.dtype].size

    @property
    def span(self) -> int:
        """The number of storage elements from the tensor's first element to its last."""
        if not self.elements:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @property
    def is_plain(self) -> bool:
        """Whether the bytes are contiguous in the file and need no conversion, as in safetensors."""
        if self.blob is None or self.flips:
            return False
        axes = zip(self.shape, self.stride, dense_stride(self.shape), strict=False)
        return all(size <= 1 or stride == dense for size, stride, dense in axes)

    def check(self) -> None:
        """Raise ValueError if the description is impossible, as in a damaged file."""
        check_numbers(self.shape, *self.stride, self.offset)
        if self.blob and len(self.shape) != len(self.stride):
            raise ValueError("a tensor has an impossible stride")
        if self.blob and self.elements and (self.offset + self.span) * DTYPES[self.dtype].size > self.blob.size:
            raise ValueError("a tensor reaches beyond its data")


def check_numbers(shape: tuple[int, ...], *others: object) -> None:
    """Raise ValueError unless a tensor could have this shape, and these strides or offsets."""
    if len(shape) > 64 or any(type(number) is not int or not 0 <= number < 2**62 for number in (*shape, *others)):
        raise ValueError("a tensor has an impossible shape")


def dense_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
