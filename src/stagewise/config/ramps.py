"""A ramp: a setting whose value follows the step of the run.

Values are computed from exact fractions of the numbers as written. So a point that is added on the line between two
others changes no bit of any value, and the steps up to it need not be trained again.
"""

import bisect
import itertools
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Literal

Points = Mapping[int, float]
"""A ramp as a config has it: from a step of the run to a value."""
Kind = Literal["batch size", "mixture weight", "loss weight", "optimizer", "model attribute", "data attribute"]

BATCH_SIZE = "loader.batch_size"
MIXTURE_WEIGHTS = "data.weights."
_KINDS: dict[Kind, str] = {
    "batch size": r"loader\.batch_size",
    "mixture weight": r"data\.weights\..+",
    "loss weight": r"losses\..+\.weight",
    "optimizer": r"(optimizers\.[^.]+\.)?optimizer\..+",
    "model attribute": r"(model|objective|batch_transforms)\..+",
    "data attribute": r"(data|loader\.collate)\..+",
}


def kind_of(key: str) -> Kind | None:
    """What a dotted key ramps, or None if it cannot be ramped."""
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, key)), None)


class Ramp:
    """Moves in a line between its points, and holds outside them. The batch size jumps at its points."""

    def __init__(self, key: str, points: Points) -> None:
        exact = {step: Fraction(repr(value)) for step, value in sorted(points.items())}
        if key == BATCH_SIZE:
            exact = {step - 1: exact[before] for before, step in itertools.pairwise(exact)} | exact
        self.steps = sorted(exact)
        self._lines = [_line(exact, first, last) for first, last in itertools.pairwise(self.steps)]
        first, last = exact[self.steps[0]], exact[self.steps[-1]]
        self._lines = [(first.numerator, 0, first.denominator), *self._lines, (last.numerator, 0, last.denominator)]
        is_attribute = kind_of(key) in ("model attribute", "data attribute")
        # If so, an attribute that holds an int gets the nearest int.
        self.is_whole = is_attribute and all(type(value) is int for value in points.values())

    def at(self, step: int) -> float:
        """The value for the step that has `step` steps before it."""
        intercept, slope, denominator = self._lines[bisect.bisect_right(self.steps, step)]
        return (intercept + slope * step) / denominator

    def like(self, current: object, step: int) -> float:
        """The value for an attribute that now holds `current`."""
        return round(self.at(step)) if self.is_whole and type(current) is int else self.at(step)

    def exactly_at(self, step: int) -> Fraction:
        intercept, slope, denominator = self._lines[bisect.bisect_right(self.steps, step)]
        return Fraction(intercept + slope * step, denominator)

    def steps_within(self, start: int, end: int | None) -> list[int]:
        """The first and last step of a range, and the points between. From each to the next, values form a line."""
        last = max(start, self.steps[-1] if end is None else end - 1)
        return sorted({start, last, *(step for step in self.steps if start < step < last)})

    def until(self, end: int | None) -> list[object]:
        """A description that is equal for ramps with equal values before step `end`."""
        corners: list[object] = []
        slope = Fraction(0)
        for step, following in itertools.pairwise(self.steps_within(0, end)):
            before, slope = slope, (self.exactly_at(following) - self.exactly_at(step)) / (following - step)
            corners += [[step, str(slope)]] if slope != before else []
        if end is None and slope:
            corners.append([self.steps[-1], "0"])
        return [str(self.exactly_at(0)), corners, self.is_whole and bool(corners)]

    def first_difference(self, other: "Ramp", start: int) -> float:
        """The first step from `start` on at which the two have different values; infinite if there is none."""
        agreed = None
        for step in sorted({*self.steps_within(start, None), *other.steps_within(start, None)}):
            value = self.exactly_at(step)
            is_alike = self.is_whole == other.is_whole or (value == self.exactly_at(start) and value.denominator == 1)
            if value != other.exactly_at(step) or not is_alike:
                return start if agreed is None else agreed + 1
            agreed = step
        return math.inf


def _line(values: Mapping[int, Fraction], first: int, last: int) -> tuple[int, int, int]:
    """The numerators of the intercept and of the slope, and their common denominator."""
    slope = (values[last] - values[first]) / (last - first)
    intercept = values[first] - slope * first
    denominator = math.lcm(slope.denominator, intercept.denominator)
    return int(intercept * denominator), int(slope * denominator), denominator


def ramps_of(section: Mapping[str, Points], *kinds: Kind) -> dict[str, Ramp]:
    """The section's ramps of these kinds, or all of them, sorted by key."""
    return {key: Ramp(key, section[key]) for key in sorted(section) if not kinds or kind_of(key) in kinds}


def first_differences(
    before: Mapping[str, Points], now: Mapping[str, Points], unramped: Mapping[str, float], start: int
) -> dict[str, int]:
    """For each key whose values differ from step `start` on, the first such step.

    `unramped` has the value that a setting holds without a ramp, as far as that is known.
    """
    found = {}
    for key in sorted({*before, *now}):
        constant = {0: unramped[key]} if key in unramped else None
        old, new = before.get(key, constant), now.get(key, constant)
        step = Ramp(key, old).first_difference(Ramp(key, new), start) if old and new else start
        if step < math.inf:
            found[key] = int(step)
    return found
