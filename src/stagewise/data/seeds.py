"""Derives seeds from the position in the run, also for generators that are created without a seed."""

import collections
import hashlib
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch

from stagewise.runtime import devices

_last_seed = [0]
_NUMPY: Any = np.random.bit_generator
_RANDOM: Any = random.Random


def derive_seed(*parts: int | str) -> int:
    """Return a 64-bit seed. Results depend on `parts`, so callers must never change their labels."""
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
    """Context that restores the global generators' states on exit."""
    states = GeneratorStates.now()
    try:
        yield
    finally:
        states.restore()


class _Entropy:
    """Replaces OS entropy with values derived from the last `reseed` and the calling function."""

    def __init__(self, label: str, seed: int | None) -> None:
        self.label = label
        self.last_reseed = last_seed()
        self.seed = self.last_reseed if seed is None else seed
        # Counted per function, so that one that runs only to fill a cache does not shift the others' seeds.
        self.calls: collections.Counter[str] = collections.Counter()

    def take(self, frame: FrameType | None) -> int | None:
        """Return a seed, or None for import-time code and the standard library (e.g. temporary file names)."""
        while frame and frame.f_globals is vars(random):
            frame = frame.f_back
        if frame is None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            return None
        if str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            return None
        if self.last_reseed != last_seed():
            self.seed = self.last_reseed = last_seed()
            self.calls.clear()
        caller = frame.f_code.co_qualname
        self.calls[caller] += 1
        return derive_seed(self.seed, self.label, caller, self.calls[caller])


@contextmanager
def fixed_entropy(label: str = "", seed: int | None = None) -> Iterator[None]:
    """Context in which unseeded new generators get a seed derived from `seed`, or else from the last `reseed`.

    A different `label` gives different seeds, so that two splits built by the same code are not identical.
    """
    entropy, randbits, plain_seed = _Entropy(label, seed), _NUMPY.randbits, _RANDOM.seed

    def fixed_randbits(count: int) -> int:
        return entropy.take(inspect.currentframe().f_back) or int(randbits(count))  # type: ignore[union-attr]

    def fixed_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        plain_seed(generator, entropy.take(inspect.currentframe().f_back) if a is None else a, version)  # type: ignore[union-attr]

    _NUMPY.randbits, _RANDOM.seed = fixed_randbits, fixed_seed
    try:
        yield
    finally:
        _NUMPY.randbits, _RANDOM.seed = randbits, plain_seed


def is_unseeded(generator: Any) -> bool:
    """Whether the generator was seeded from OS entropy, of which NumPy takes 128 bits and Python 624 words."""
    if isinstance(generator, random.Random):
        *words, position = generator.getstate()[1]
        return position == len(words) and words[0] == 1 << 31 and len(set(_seed_words(words))) > len(words) // 2
    bit_generator = getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bit_generator, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and 96 < entropy.bit_length() <= 128


def _seed_words(state: list[int]) -> list[int]:
    """Recover the seed words by undoing the Mersenne Twister's two mixing passes. A short seed's words repeat."""
    words = np.array(state, dtype=np.uint32)
    start = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]
    mixed = (words[3:] + np.arange(3, len(words), dtype=np.uint32)) ^ (words ^ words >> 30)[2:-1] * 1566083941
    return list(mixed[1:] - (start[4:] ^ (mixed ^ mixed >> 30)[:-1] * 1664525))
