"""Randomness as a function of where a run stands, so that none of it needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stagewise import devices

_last_seed = [0]


def derive_seed(*parts: int | str) -> int:
    """A seed of 64 bits for one purpose. Results depend on the parts, so no caller's labels may change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def reseed(seed: int) -> None:
    """Seed the global generators. `torch.manual_seed` would cost a hundred times as much."""
    _last_seed[0] = seed
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
    devices.seed(seed)


def last_seed() -> int:
    return _last_seed[0]


@dataclass(frozen=True)
class GeneratorStates:
    """The states of the global generators. Torch's are arrays, which are quicker to send than tensors."""

    python: Any
    numpy: Any
    cpu: np.ndarray
    gpu: np.ndarray | None

    @classmethod
    def now(cls) -> "GeneratorStates":
        state = devices.generator_state()
        gpu = None if state is None else state.numpy()
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), gpu)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(torch.from_numpy(self.cpu))
        if self.gpu is not None:
            devices.set_generator_state(torch.from_numpy(self.gpu))


@contextmanager
def generators_restored() -> Iterator[None]:
    """What is drawn from the global generators in here, or seeded, leaves no trace."""
    states = GeneratorStates.now()
    try:
        yield
    finally:
        states.restore()
