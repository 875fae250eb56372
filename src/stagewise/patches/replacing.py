"""Replaces an attribute of one object. A missing attribute raises, so that a patch never silently does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)
    vars(owner)[name] = value


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Context in which the attribute has this value. Works for both instance and inherited attributes."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    replace(owner, name, value)
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
