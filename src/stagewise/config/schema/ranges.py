"""A resource that is one number, or a range such as {min: 1, max: 8}."""

import functools
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter

from stagewise.config.schema.value_types import Count, Section, as_minutes

MAX_NODES = 4096


class Bounds(Section):
    min: int
    max: int


def _or_bounds(number: Any) -> BeforeValidator:
    adapter = functools.cache(lambda: TypeAdapter(number))

    def read(value: Any) -> Any:
        if isinstance(value, Bounds):
            return value
        if not isinstance(value, dict):
            return adapter().validate_python(value)
        if value.keys() != {"min", "max"} or None in value.values():
            raise ValueError("is a range, so it needs exactly the keys min and max.")
        low, high = (adapter().validate_python(value[key]) for key in ("min", "max"))
        if low > high:
            raise ValueError("has a min above its max. Swap them.")
        return low if low == high else Bounds(min=low, max=high)

    return BeforeValidator(read)


Nodes = Annotated[int | Bounds, _or_bounds(Annotated[Count, Field(le=MAX_NODES)])]
Minutes = Annotated[int | Bounds, _or_bounds(Annotated[int, BeforeValidator(as_minutes), Field(ge=1)])]
