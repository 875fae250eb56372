"""Handles the user's own random generators, and the user's iterators, which cannot be saved."""

import io
import itertools
import random
import warnings
from collections.abc import Mapping
from contextlib import suppress
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from stagewise.runtime import devices
from stagewise.user_state.owners import Search, as_owners, attributes_of, members

Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator

_GLOBAL = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_MAX_DEPTH = 4


def is_generator(value: Any) -> bool:
    """Whether the value is a generator with state, other than the global ones, which are seeded for each step."""
    if not isinstance(value, Generator) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is one for one in (*_GLOBAL, *devices.generators()))


def generators_in(roots: Mapping[str, Any]) -> dict[str, Generator]:
    """Return, by path, the generators that the roots hold or refer to, including those inside datasets."""
    search = Search(in_data=True)
    values = list(roots.items())
    for path, owner in search.owners(as_owners(roots, search)).items():
        values += [(f"{path}/{name}", value) for name, value in attributes_of(owner).items()]
    found: dict[int, tuple[str, Generator]] = {}
    for path, value in (member for pair in values for member in members(*pair)):
        if is_generator(value):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def state_of(generator: Generator) -> Any:
    """Return the generator's state as plain values that `==` can compare."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _with_lists(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)  # type: ignore[union-attr]


def _with_lists(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def kind_of(generator: Generator) -> str:
    """Return a name from which `new_generator` creates a generator of the same kind."""
    if isinstance(generator, torch.Generator):
        return generator.device.type
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    return "Random" if isinstance(generator, random.Random) else "RandomState"


def new_generator(kind: str) -> Generator:
    if kind in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        return np.random.Generator(getattr(np.random, kind)())
    plain = {"Random": random.Random, "RandomState": np.random.RandomState}
    return plain[kind]() if kind in plain else torch.Generator(kind)  # type: ignore[return-value]


def seed(generator: Generator, value: int) -> None:
    """Seed any kind of generator with a value of up to 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(value)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.RandomState):
        generator.seed([value & 0xFFFFFFFF, value >> 32])
    else:
        generator.bit_generator.state = type(generator.bit_generator)(value).state


def iterators_in(value: Any, *, with_files: bool) -> list[Any]:
    found = (member for _, member in members("", value) if hasattr(type(member), "__next__"))
    return [iterator for iterator in found if with_files or not isinstance(iterator, io.IOBase)]


def position_of(iterator: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """Return the iterator's visible counters. If they differ for the same code, the positions differ."""
    parts: list[Any] = []
    if isinstance(iterator, itertools.count):
        return [repr(iterator)]
    if isinstance(iterator, GeneratorType):
        parts = [iterator.gi_frame.f_lasti, *iterator.gi_frame.f_locals.values()] if iterator.gi_frame else []
    elif hasattr(iterator, "__dict__"):
        parts = [value for name, value in vars(iterator).items() if "seed" not in name and "pid" not in name]
    else:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # not every iterator can be pickled
            reduced = iterator.__reduce__()[1:]
            parts = [part for item in reduced for part in (item if isinstance(item, tuple) else [item])]
    inner = [position_of(part, depth - 1) for part in parts if depth and hasattr(type(part), "__next__")]
    return [*(part for part in parts if type(part) is int), *inner]
