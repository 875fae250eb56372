"""`stagewise inspect`."""

import json
import math
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from stagewise.errors import StagewiseError, some_of
from stagewise.terminal import size_text
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.envelopes import candidates, raw_entry, weights_in
from stagewise.weights.formats.stored_tensors import StoredTensor
from stagewise.weights.sources.fetching import open_source

_MAX_GROUPS = 24


def describe(source: str, key: str | None, *, every_tensor: bool, as_json: bool) -> str:
    checkpoint = open_source(source)
    try:
        found = [weights_in(checkpoint, key)]
    except StagewiseError:  # here, several candidates are an answer
        if key is not None or not candidates(checkpoint):
            raise
        found = [weights_in(checkpoint, candidate) for candidate in candidates(checkpoint)]
    facts = {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "bytes": sum(file.stat().st_size for file in checkpoint.files),
        "step": checkpoint.step,
        "epoch": checkpoint.number("epoch"),
        "stage": _brief(raw_entry(checkpoint)["stage"]) if "stage" in raw_entry(checkpoint) else None,
    }
    entries = _entries(checkpoint, [weights.envelope for weights in found])
    if as_json:
        tensors = {
            weights.envelope: {name: {"dtype": own.dtype, "shape": own.shape} for name, own in weights.tensors.items()}
            for weights in found
        }
        return json.dumps({**facts, "entries": entries, "weights": tensors})
    lines = [f"{source}: {checkpoint.format}, {size_text(facts['bytes'])}"]  # type: ignore[arg-type]
    lines += [", ".join(f"{name} {facts[name]}" for name in ("stage", "step", "epoch") if facts[name] is not None)]
    for weights in found:
        types = Counter(tensor.dtype for tensor in weights.tensors.values())
        lines += [f"\n{weights.envelope or 'Weights'}: {_count(weights.tensors.values())} ({', '.join(types)})"]
        lines += _aligned(_listed(weights.tensors) if every_tensor else _grouped(weights.tensors))
    if entries:
        lines += ["\nOther entries", *_aligned(entries.items())]
    # A checkpoint's text must not steer the terminal.
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in "\n".join(filter(None, lines)))


def _count(tensors: Iterable[StoredTensor]) -> str:
    listed = list(tensors)
    return f"{len(listed)} tensor{'s' * (len(listed) != 1)}, {sum(tensor.elements for tensor in set(listed)):,} values"


def _listed(tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, str]]:
    first: dict[StoredTensor, str] = {}
    for name, tensor in tensors.items():
        tied = f", tied to {first[tensor]}" if first.setdefault(tensor, name) != name and tensor.elements else ""
        yield name, f"{list(tensor.shape)} {tensor.dtype}{tied}"


def _grouped(tensors: dict[str, StoredTensor]) -> Iterable[tuple[str, str]]:
    """By as many leading parts of the names as fit on a screen."""
    if len(tensors) <= _MAX_GROUPS:
        return _listed(tensors)
    best: dict[str, list[StoredTensor]] = {}
    for depth in range(1, 6):
        groups = defaultdict(list)
        for name, tensor in tensors.items():
            groups[".".join(name.split(".")[:depth])].append(tensor)
        best = groups if len(groups) <= _MAX_GROUPS or not best else best
    rows = [(name, _count(group)) for name, group in best.items()]
    return rows[:_MAX_GROUPS] + [("…", "--tensors lists them all")] * (len(rows) > _MAX_GROUPS)


def _aligned(pairs: Iterable[tuple[str, str]]) -> list[str]:
    rows = list(pairs)
    width = max(len(name) for name, _ in rows)
    return [f"  {name:{width}}  {text}" for name, text in rows]


def _entries(checkpoint: CheckpointFile, envelopes: list[str]) -> dict[str, str]:
    others = {name: value for name, value in checkpoint.content.items() if isinstance(name, str)}
    if "" in envelopes:
        others = {
            name: value
            for name, value in others.items()
            if not (isinstance(value, StoredTensor) or name in candidates(checkpoint))
        }
    return {name: _brief(value) for name, value in {**checkpoint.metadata, **others}.items() if name not in envelopes}


def _brief(value: Any) -> str:
    if isinstance(value, StoredTensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, dict):
        plain = all(isinstance(item, str | float | bool | None) or type(item) is int for item in value.values())
        return "{" + some_of((f"{_brief(k)}: {_brief(v)}" if plain else _brief(k) for k, v in value.items()), 6) + "}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if isinstance(value, int) and math.log2(abs(value) + 1) > 200:
        return "a very large number"
    return (
        value[:100]
        if isinstance(value, str)
        else reprlib.Repr().repr(value)
        if isinstance(value, bytes)
        else repr(value)[:100]
    )
