"""What is asked of the process that runs Hydra, and what it answers. Both travel as lines of JSON."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


class Request(_Message):
    """One composition."""

    folder: str
    name: str
    overrides: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()


class Value(_Message):
    """A part of the composed config, with its interpolations resolved."""

    kind: Literal["scalar", "mapping", "list", "error"]
    content: Any = None  # of a scalar, or the message of an error
    children: list[tuple[Any, "Value"]] = []


class CompositionInputs(_Message):
    """All that a composition has read, each with a digest. Its answer holds for as long as these do."""

    files: dict[str, str] = {}
    listings: dict[str, str] = {}  # of folders
    variables: dict[str, str] = {}


class Answer(_Message):
    """The composed config, or why there is none."""

    failure: str = ""
    config: Value | None = None
    locations: dict[str, str] = {}  # by dotted key, the file and line that has set it last
    overridden_keys: list[str | None] = []  # for each override, its key if that is one of the config's
    interpolations: list[str] = []  # the texts that hold any
    inputs: CompositionInputs | None = None  # None if they cannot be known
