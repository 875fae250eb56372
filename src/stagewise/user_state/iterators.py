"""Iterators, which nothing can save. How far one has come can often be told all the same."""

import io
import itertools
import warnings
from contextlib import suppress
from types import GeneratorType
from typing import Any

from stagewise.user_state.owners import members

_MAX_DEPTH = 4


def iterators_in(value: Any, *, with_files: bool) -> list[Any]:
    found = (member for _, member in members("", value) if hasattr(type(member), "__next__"))
    return [iterator for iterator in found if with_files or not isinstance(iterator, io.IOBase)]


def position_of(iterator: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """The counters that it shows. Two iterators of the same code whose positions differ stand in different places."""
    parts: list[Any] = []
    if isinstance(iterator, itertools.count):
        return [repr(iterator)]
    if isinstance(iterator, GeneratorType):
        parts = [iterator.gi_frame.f_lasti, *iterator.gi_frame.f_locals.values()] if iterator.gi_frame else []
    elif hasattr(iterator, "__dict__"):
        parts = [value for name, value in vars(iterator).items() if "seed" not in name and "pid" not in name]
    else:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # not each one can be pickled
            reduced = iterator.__reduce__()[1:]
            parts = [part for item in reduced for part in (item if isinstance(item, tuple) else [item])]
    inner = [position_of(part, depth - 1) for part in parts if depth and hasattr(type(part), "__next__")]
    return [*(part for part in parts if type(part) is int), *inner]
