"""`stagewise inspect`: what a checkpoint holds, without reading its tensors."""

import json
import math
import reprlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from stagewise import secret_values
from stagewise.errors import StagewiseError, printable, some_of
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.terminal import size_text
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import Weights, candidates, raw_entry, weights_in
from stagewise.weights.sources.fetching import open_unverified

_MAX_GROUPS = 24


def describe(source: str, key: str | None, *, every_tensor: bool, as_json: bool) -> str:
    """Return the text to print."""
    checkpoint = open_unverified(source)
    found = _sets_of_weights(checkpoint, key)
    size = sum(file.stat().st_size for file in checkpoint.files)
    progress = {
        "step": checkpoint.step,
        "epoch": checkpoint.number("epoch"),
        "stage": _brief(raw_entry(checkpoint)["stage"]) if "stage" in raw_entry(checkpoint) else None,
    }
    entries = _other_entries(checkpoint, [weights.key for weights in found])
    if as_json:
        file = {"path": str(checkpoint.path), "format": checkpoint.format, "bytes": size}
        tensors = {weights.key: _types_and_shapes(weights) for weights in found}
        return json.dumps({**file, **progress, "entries": entries, "weights": tensors})
    lines = [f"{source}: {checkpoint.format}, {size_text(size)}"]
    lines += [
        ", ".join(f"{name} {progress[name]}" for name in ("stage", "step", "epoch") if progress[name] is not None)
    ]
    for weights in found:
        types = Counter(tensor.dtype for tensor in weights.tensors.values())
        lines += [f"\n{weights.key or 'Weights'}: {_count(weights.tensors.values())} ({', '.join(types)})"]
        lines += _aligned(_listed(weights.tensors) if every_tensor else _grouped(weights.tensors))
    if entries:
        lines += ["\nOther entries", *_aligned(entries.items())]
    text = secret_values.hide("\n".join(line for line in lines if line))
    return "\n".join(map(printable, text.split("\n")))


def _sets_of_weights(checkpoint: CheckpointFile, key: str | None) -> list[Weights]:
    """Return the weights under `key`, or every candidate if a load would ask the user to choose."""
    try:
        return [weights_in(checkpoint, key)]
    except StagewiseError:
        if key is not None or not candidates(checkpoint):
            raise
        return [weights_in(checkpoint, candidate) for candidate in candidates(checkpoint)]


def _types_and_shapes(weights: Weights) -> dict[str, Any]:
    return {name: {"dtype": tensor.dtype, "shape": tensor.shape} for name, tensor in weights.tensors.items()}


def _count(tensors: Collection[StoredTensor]) -> str:
    """Describe the number of tensors and values. Tied tensors' values are counted once."""
    noun = "tensor" if len(tensors) == 1 else "tensors"
    return f"{len(tensors)} {noun}, {sum(tensor.elements for tensor in set(tensors)):,} values"


def _listed(tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, str]]:
    first: dict[StoredTensor, str] = {}
    for name, tensor in tensors.items():
        tied = f", tied to {first[tensor]}" if first.setdefault(tensor, name) != name and tensor.elements else ""
        yield name, f"{list(tensor.shape)} {tensor.dtype}{tied}"


def _grouped(tensors: dict[str, StoredTensor]) -> Iterable[tuple[str, str]]:
    """Group the tensors by the longest name prefixes that still fit on a screen."""
    if len(tensors) <= _MAX_GROUPS:
        return _listed(tensors)
    best: dict[str, list[StoredTensor]] = {}
    for depth in range(1, 6):
        groups = defaultdict(list)
        for name, tensor in tensors.items():
            groups[".".join(name.split(".")[:depth])].append(tensor)
        if len(groups) <= _MAX_GROUPS or not best:
            best = groups
    rows = [(name, _count(group)) for name, group in best.items()]
    if len(rows) > _MAX_GROUPS:
        return [*rows[:_MAX_GROUPS], ("…", "--tensors lists them all")]
    return rows


def _aligned(pairs: Iterable[tuple[str, str]]) -> list[str]:
    rows = list(pairs)
    width = max(len(name) for name, _ in rows)
    return [f"  {name:{width}}  {text}" for name, text in rows]


def _other_entries(checkpoint: CheckpointFile, weight_keys: list[str]) -> dict[str, str]:
    others = {name: value for name, value in checkpoint.content.items() if isinstance(name, str)}
    if "" in weight_keys:
        others = {
            name: value
            for name, value in others.items()
            if not (isinstance(value, StoredTensor) or name in candidates(checkpoint))
        }
    return {name: _brief(value) for name, value in {**checkpoint.metadata, **others}.items() if name not in weight_keys}


def _brief(value: Any) -> str:
    """Describe any value in a few words."""
    if isinstance(value, StoredTensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, dict):
        plain = all(isinstance(item, str | float | bool | None) or type(item) is int for item in value.values())
        items = (f"{_brief(key)}: {_brief(item)}" if plain else _brief(key) for key, item in value.items())
        return "{" + some_of(items, 6) + "}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if isinstance(value, int) and math.log2(abs(value) + 1) > 200:
        return "a very large number"
    if isinstance(value, bytes):
        return reprlib.repr(value)
    if isinstance(value, str):
        return value[:100]
    return repr(value)[:100]
