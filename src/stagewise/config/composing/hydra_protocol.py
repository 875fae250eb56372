"""The requests to the Hydra subprocess and its answers, each sent as one line of JSON."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


class Request(_Message):
    """The arguments of one Hydra composition."""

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
    """Digests of everything a composition read. Its cached answer is valid while they are unchanged."""

    files: dict[str, str] = {}
    listings: dict[str, str] = {}  # of folders
    variables: dict[str, str] = {}


class Answer(_Message):
    """The composed config, or why there is none."""

    failure: str = ""
    config: Value | None = None
    locations: dict[str, str] = {}  # dotted key -> the file and line that set it last
    overridden_keys: list[str | None] = []  # for each override, its key if the config has it
    interpolations: list[str] = []  # the strings that contain ${...}
    inputs: CompositionInputs | None = None  # None if they cannot be known
