"""The progress and duration of each attempt at a stage."""

from contextlib import suppress

from pydantic import BaseModel, ConfigDict

from stagewise.store import atomic
from stagewise.store.folders import StageFolder


class Attempt(BaseModel):
    """The contents of attempts/<number>.json."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    number: int
    gpus: int = 0
    seconds: float = 0
    first_step: int | None = None
    step: int | None = None
    end: int | None = None
    speed: float | None = None  # steps a second
    metrics: dict[str, float] = {}
    tokens: int | None = None  # seen so far, also in earlier attempts and stages
    tokens_per_second: float | None = None
    peak_memory_mb: float | None = None


def save_attempt(folder: StageFolder, attempt: Attempt) -> None:
    atomic.write_text(folder.path / "attempts" / f"{attempt.number:04d}.json", attempt.model_dump_json(indent=2) + "\n")


def attempts_at(folder: StageFolder) -> list[Attempt]:
    found = []
    for file in (folder.path / "attempts").glob("[0-9]*.json"):
        with suppress(OSError, ValueError):  # they are only informational
            found.append(Attempt.model_validate_json(file.read_bytes()))
    return sorted(found, key=lambda attempt: attempt.number)
