"""Walks through values that are nested in dicts, lists and tuples. This needs no torch."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def tree_map(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy the containers, applying `function` to each leaf. A dict keeps its class and attributes."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = tree_map(function, item)
        return copied
    if type(value) in (list, tuple):
        return type(value)(tree_map(function, item) for item in value)
    return function(value)


def children(container: Any) -> Iterator[tuple[Any, Any]]:
    """Return a mapping's (key, item) pairs, or a sequence's (index, item) pairs."""
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def tree_leaves(value: Any) -> Iterator[Any]:
    """Yield the non-container values at any depth."""
    if isinstance(value, Mapping | list | tuple):
        for _, item in children(value):
            yield from tree_leaves(item)
    else:
        yield value
