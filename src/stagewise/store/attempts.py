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
    nodes: int | None = None  # only if the stage has a range of them
    began: float | None = None  # a Unix time
    seconds: float = 0
    first_step_after: float | None = None  # seconds after it began
    last_step_after: float | None = None  # likewise, for `step`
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


def seconds_lost(before: Attempt, after: Attempt) -> float | None:
    """The time between two attempts' steps, with that of the steps which the second had to repeat."""
    if not (before.began and after.began and (speed := after.speed or before.speed)):
        return None
    gap = after.began + (after.first_step_after or 0) - before.began - (before.last_step_after or 0)
    return max(0, gap - ((after.first_step or 0) + 1 - (before.step or 0)) / speed)
