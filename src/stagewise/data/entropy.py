"""Gives a seed to generators that data code makes without one, as with `default_rng()` or `random.Random()`."""

import collections
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from stagewise.data import seeds

_NUMPY: Any = np.random.bit_generator
_RANDOM: Any = random.Random


class _Entropy:
    """Stands in for the operating system's. It depends on the last `reseed`, and on the function that asks."""

    def __init__(self, label: str, seed: int | None) -> None:
        self.label = label
        self.last_reseed = seeds.last_seed()
        self.seed = self.last_reseed if seed is None else seed
        # Counted by function, so that one which runs only to fill a cache does not move the others.
        self.calls: collections.Counter[str] = collections.Counter()

    def take(self, frame: FrameType | None) -> int | None:
        """None for what needs real entropy, such as the names of temporary files, or what an import makes."""
        while frame and frame.f_globals is vars(random):
            frame = frame.f_back
        if frame is None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            return None
        if str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            return None
        if self.last_reseed != seeds.last_seed():
            self.seed = self.last_reseed = seeds.last_seed()
            self.calls.clear()
        caller = frame.f_code.co_qualname
        self.calls[caller] += 1
        return seeds.derive_seed(self.seed, self.label, caller, self.calls[caller])


@contextmanager
def fixed_entropy(label: str = "", seed: int | None = None) -> Iterator[None]:
    """In here, a new generator without a seed gets one, from `seed` or else from the last `reseed`.

    Equal code gets other seeds under another `label`, so that two splits do not come out the same.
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
    """Whether the operating system has seeded it. NumPy takes 128 bits from there, and Python 624 words."""
    if isinstance(generator, random.Random):
        *words, position = generator.getstate()[1]
        return position == len(words) and words[0] == 1 << 31 and len(set(_seed_words(words))) > len(words) // 2
    bit_generator = getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bit_generator, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and 96 < entropy.bit_length() <= 128


def _seed_words(state: list[int]) -> list[int]:
    """Undo the two passes in which a Mersenne Twister mixes its seed in. A short seed's words come again and again."""
    words = np.array(state, dtype=np.uint32)
    start = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]
    mixed = (words[3:] + np.arange(3, len(words), dtype=np.uint32)) ^ (words ^ words >> 30)[2:-1] * 1566083941
    return list(mixed[1:] - (start[4:] ^ (mixed ^ mixed >> 30)[:-1] * 1664525))
