"""How far a stage trains the same steps as a stored one of its lineage, whose ramps or length differ."""

import math
from collections.abc import Mapping
from typing import Any

from stagewise.config.ramps import Points, first_differences, kind_of
from stagewise.config.schema.settings import Length, Settings


def ramp_differences(
    stored: Mapping[str, Points], held: Mapping[str, float], settings: Settings, start: int
) -> dict[str, int]:
    """For each ramp that differs from the `stored` one, the number of steps of the run before its first difference.

    A setting without a ramp has its value from the config. An attribute may differ from the argument of its name, so
    only those in `held` are known.
    """
    unramped = dict(held)
    for key in stored.keys() ^ settings.ramps.keys():
        if kind_of(key) not in ("model attribute", "data attribute") and type(value := settings.value_at(key)) in (
            int,
            float,
        ):
            unramped[key] = value
    return first_differences(stored, settings.ramps, unramped, start)


def shared_until(differences: Mapping[str, int]) -> float:
    """The last step whose checkpoint the two stages have in common."""
    return min(differences.values(), default=math.inf)


def has_same_length(stored: Mapping[str, Any], settings: Settings) -> bool:
    """`stored` holds the other stage's settings as plain values."""
    return all(stored.get(key) == getattr(settings, key) for key in Length.model_fields)
