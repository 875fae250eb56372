"""Randomness as a function of where a run stands, so that none of it needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def derive_seed(*parts: int | str) -> int:
    """A seed of 64 bits for one purpose. Results depend on the parts, so no caller's labels may change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def reseed(seed: int) -> None:
    """Seed the global generators. `torch.manual_seed` would cost a hundred times as much."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


@dataclass(frozen=True)
class GeneratorStates:
    """The states of the global generators. Torch's are arrays, which are quicker to send than tensors."""

    python: Any
    numpy: Any
    cpu: np.ndarray
    gpu: np.ndarray | None

    @classmethod
    def now(cls) -> "GeneratorStates":
        gpu = torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), gpu)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(torch.from_numpy(self.cpu))
        if self.gpu is not None:
            torch.cuda.set_rng_state(torch.from_numpy(self.gpu))


@contextmanager
def generators_restored() -> Iterator[None]:
    """What is drawn from the global generators in here, or seeded, leaves no trace."""
    states = GeneratorStates.now()
    try:
        yield
    finally:
        states.restore()


def generator_states(owner: Any) -> list[str]:
    """The states of the generators among an object's own attributes, as text to compare."""
    states: list[Any] = []
    for value in getattr(owner, "__dict__", {}).values():
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            states.append(hash(value.getstate()[1]))
        elif isinstance(value, np.random.Generator):
            states.append(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            states.append(value.get_state()[1:3])  # type: ignore[index]
        elif isinstance(value, torch.Generator):
            states.append(hashlib.sha256(value.get_state().numpy().data).digest())
    return list(map(repr, states))


def private_generators(owner: Any, depth: int = 3) -> list[str]:
    """Attributes that hold a generator which `reseed` does not reach."""
    found = []
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, GENERATORS):
            found.append(f"{type(owner).__name__}.{name}")
        elif depth and not isinstance(value, type):
            if name == "_modules":  # a module's children, which are followed to any depth
                parts, depth_left = list(value.values()), depth
            elif isinstance(value, list | tuple):
                parts, depth_left = list(value[:20]), depth - 1
            else:
                parts, depth_left = [value], depth - 1
            for part in parts:
                if isinstance(part, Dataset) or callable(part):
                    found += private_generators(part, depth_left)
    return list(dict.fromkeys(found))
