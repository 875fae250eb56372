"""Replaces an attribute of one object. A name that the object does not have is an error, and no silent no-op."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)
    vars(owner)[name] = value


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Afterwards, the object has its own attribute again, or its class's."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    replace(owner, name, value)
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
