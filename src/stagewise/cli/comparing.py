"""`stagewise diff`: how the weights of two checkpoints differ."""

from collections.abc import Iterator

import torch

from stagewise.tensor_files.reading import read_tensor
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.formats.weight_entries import weights_in
from stagewise.weights.loading.matching import best_prefixes
from stagewise.weights.sources.fetching import open_source


def compare(a: str, b: str, key_a: str | None, key_b: str | None) -> Iterator[str]:
    """Yield the lines to print."""
    first, second = weights_in(open_source(a), key_a).tensors, weights_in(open_source(b), key_b).tensors
    answers = best_prefixes(dict.fromkeys(first), dict.fromkeys(second))
    old, new = answers[0] if len(answers) == 1 else ("", "")
    if old != new:
        yield f'"{old}" in A is "{new}" in B.'
    moved = {name: new + name.removeprefix(old) for name in first if name.startswith(old)}
    pairs = {name: other for name, other in moved.items() if other in second}
    equal = 0
    for name, other in pairs.items():
        if difference := _difference(first[name], second[other]):
            yield f"~ {name}  {difference}"
        else:
            equal += 1
    paired = set(pairs.values())
    only_a = [name for name in first if name not in pairs]
    only_b = [name for name in second if name not in paired]
    yield from (f"- {name}  {list(first[name].shape)}" for name in only_a)
    yield from (f"+ {name}  {list(second[name].shape)}" for name in only_b)
    yield f"{equal} equal, {len(pairs) - equal} different, {len(only_a)} only in A, {len(only_b)} only in B."


def _difference(a: StoredTensor, b: StoredTensor) -> str | None:
    """Describe how two tensors differ, or return None if they are equal."""
    if a.shape != b.shape:
        return f"shape {list(a.shape)} -> {list(b.shape)}"
    dtype = torch.complex128 if "complex" in a.dtype or "complex" in b.dtype else torch.float64
    first = read_tensor(a).to(dtype)
    second = read_tensor(b).to(dtype)
    same = (first == second) | (first.isnan() & second.isnan())
    types = f"{a.dtype} -> {b.dtype}, " if a.dtype != b.dtype else ""
    if same.all():
        return f"{types}equal values" if types else None
    gaps = (first - second).abs().masked_fill(same, 0)
    relative = f", {float(gaps.norm() / first.norm()):.3g} of its norm" if first.norm() else ""
    return f"{types}by up to {float(gaps.max()):.3g}{relative}"
