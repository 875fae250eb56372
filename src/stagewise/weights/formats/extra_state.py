"""Handles what modules save through `get_extra_state`, which can be any value.

Safetensors holds only tensors, so a conversion writes the value's tensors beside the weights, and the rest of it into
the file's metadata.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.tensor_files.stored_tensors import StoredTensor

KEY = "_extra_state"
_METADATA = "extra_state"


def is_within(name: str) -> bool:
    """Whether the name is that of an extra state, or of a part of one."""
    return KEY in name.split(".")


def found_in(content: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield, by dotted name, the extra states in a checkpoint's content that can be rebuilt without running code."""
    if not isinstance(content, dict):
        return
    for key, value in content.items():
        name = f"{prefix}{key}"
        if name.rpartition(".")[2] != KEY:
            yield from found_in(value, f"{name}.")
        elif _is_plain(value):
            yield name, value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, (*value, *value.values())))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, StoredTensor | str | int | float | None)


def for_safetensors(states: Mapping[str, Any]) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Encode extra states as tensors and metadata."""
    tensors: dict[str, StoredTensor] = {}

    def described(name: str, value: Any) -> Any:
        if isinstance(value, StoredTensor):
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[described(name, key), described(f"{name}.{key}", item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [described(f"{name}.{position}", item) for position, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        return value

    descriptions = {name: described(name, value) for name, value in states.items()}
    metadata = {_METADATA: json.dumps(descriptions)} if states else {}
    return tensors, metadata


def from_safetensors(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Decode the extra states that `for_safetensors` encoded."""

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return [rebuilt(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return tensors[value["tensor"]]
        return dict(rebuilt(value["dict"])) if "dict" in value else tuple(rebuilt(value["tuple"]))

    return {name: rebuilt(value) for name, value in json.loads(metadata.get(_METADATA, "{}")).items()}
