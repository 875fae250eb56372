"""`search`, and the ranges of a sweep: what a trial draws from, and the random draw."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field, model_validator

from stagewise.config.schema.value_types import Count, Section, Spec, Whole

AT_ONCE = 4
_DIGITS = 6  # so that a drawn value can be read, and written down exactly
_LARGEST = 1e15

Draw = dict[str, int | float]
"""By swept key, a number from its range, or a position in its list."""


class Range(Section):
    """The numbers from `low` to `high`, both included. They are whole numbers if both ends are."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _holds_values(self) -> "Range":
        if not (abs(self.low) <= _LARGEST and abs(self.high) <= _LARGEST):
            raise ValueError(f"has an end beyond the limit of {_LARGEST:g}. Write finite numbers.")
        if self.low >= self.high:
            raise ValueError(f"is empty: low is {self.low:g}, and high is {self.high:g}. Make high larger than low.")
        if self.log and self.low <= 0:
            raise ValueError(f"is logarithmic, but starts at {self.low:g}. Start above 0, or remove log.")
        if self.is_whole and (self.low, self.high) == (0, 1):
            raise ValueError("holds only the whole numbers 0 and 1. For fractions write high: 1.0; for these, [0, 1].")
        return self

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def rounded(self, value: float) -> int | float:
        nearest = round(value) if self.is_whole else float(f"{value:.{_DIGITS}g}")
        within = min(max(nearest, self.low), self.high)
        return int(within) if self.is_whole else float(within)

    def at(self, fraction: float) -> int | float:
        """The value at this fraction of the range, on its scale."""
        margin = 0.5 if self.is_whole else 0  # so that the ends are as likely as their neighbours
        low, high = self.low - margin, self.high + margin
        return self.rounded(low * (high / low) ** fraction if self.log else low + (high - low) * fraction)


class Search(Section):
    """How many variants are drawn from `sweep`, and by what."""

    trials: Count
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    at_once: Annotated[Count, Field(le=1000)] | None = None
    sampler: Spec | None = None

    @model_validator(mode="after")
    def _batches_need_a_sampler(self) -> "Search":
        if self.at_once and not self.sampler:
            raise ValueError("has at_once, but no sampler. Random trials all start together; limit them with --jobs.")
        return self


Space = Mapping[str, Range | int]
"""By swept key, its range, or the length of its list."""


def size_of(space: Space) -> float:
    """The number of different draws."""
    return math.prod(
        axis if isinstance(axis, int) else axis.high - axis.low + 1 if axis.is_whole else math.inf
        for axis in space.values()
    )


def random_draws(space: Space, seed: int) -> Iterator[Draw]:
    """Yield draws without repeats. They are hashes, so they are the same on any machine and in any release."""
    seen = set()
    for number in itertools.count():
        draw: Draw = {}
        for key, axis in space.items():
            digest = hashlib.sha256(f"{seed}/{number}/{key}".encode()).digest()
            fraction = int.from_bytes(digest[:6]) / 2**48
            draw[key] = int(fraction * axis) if isinstance(axis, int) else axis.at(fraction)
        if (values := tuple(draw.values())) not in seen:
            seen.add(values)
            yield draw
        elif number > 1000 * len(seen):  # a narrow range of rounded numbers has run out
            return
