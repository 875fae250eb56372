"""What stages and tasks have in common: each is a node of the run's graph, with a fingerprint and a folder."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from stagewise.config.sweeps import variant_name
from stagewise.config.tree import dotted
from stagewise.plan.rollbacks import recovers_differently
from stagewise.provenance.made_from import DivisionSettings

CERTAIN_CONDITIONS = ("track", "schedule")
"""The conditions that every result depends on. They are not in the fingerprint, whose format cannot change."""
WHOLE_LENGTH = "whole_length"
"""The condition that a step of a stage depends on if anything has read the stage's length."""


def key_of(values: Mapping[str, str], name: str) -> str:
    return f"{variant_name(dict(values))}/{name}" if values else name


@dataclass(frozen=True)
class ComparisonContext:
    """The config's part in comparing a stored result with the current code and data."""

    writer: str = ""  # files that this writer wrote are not inputs; see `Result.writer`
    untracked: Collection[str] = ()  # paths
    division: DivisionSettings | None = None
    conditions: Mapping[str, str] = field(default_factory=dict)


class UsedResult(BaseModel):
    """The stage or task behind one `${result:...}`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    key: str
    fingerprint: str
    is_task: bool
    file: str = ""  # the file name that follows the reference, if any


class Result(BaseModel):
    """One stage or task of one variant, with all that its jobs need. A saved plan stores these fields."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    KIND: ClassVar[str]

    name: str
    values: dict[str, str] = {}  # of its variant
    fingerprint: str  # the name of its folder
    declared: str = ""  # the fingerprint without the suffix for different code, data or conditions
    position: int = 0  # its index in dependency order
    after: list[str] = []  # the keys of the results that it directly depends on
    chosen_by: list[str] = []  # the rules of the choices that it follows from
    conditions: dict[str, str]  # settings outside the fingerprint; a result records those that it depends on
    snapshot: str | None = None  # in a saved plan, the archive of the source that its jobs run
    commit: str | None = None  # and the project's Git commit at that time
    has_remote: bool = False  # and whether its run has a remote
    planned_at: int = 0  # and that time, in nanoseconds
    places: dict[str, str]  # dotted key -> where it was written, for errors raised in jobs

    @property
    def variant(self) -> str:
        return variant_name(self.values)

    @property
    def key(self) -> str:
        """Its folder within the run's results, and its name in a job's command."""
        return key_of(self.values, self.name)

    @property
    def title(self) -> str:
        """Its name at the start of a sentence."""
        return f'{self.KIND} "{self.key}"'

    @property
    def built_on(self) -> list[str]:
        """The fingerprints of the results whose contents decide this one."""
        raise NotImplementedError

    @property
    def certain_conditions(self) -> dict[str, str]:
        return {name: value for name, value in self.conditions.items() if name in CERTAIN_CONDITIONS}

    @property
    def writer(self) -> str:
        """The owner of files that its jobs write outside results/. All stages share one, and each task has its own."""
        return ""

    @property
    def division(self) -> DivisionSettings | None:
        """How the batch is divided; None for a task."""
        return None

    @property
    def comparison(self) -> ComparisonContext:
        return ComparisonContext(self.writer, division=self.division, conditions=self.conditions)

    def conflicts_with(self, recorded: Mapping[str, str]) -> bool:
        """Whether the recorded conditions of a stored result rule it out for this one."""
        names = [name for name in (*CERTAIN_CONDITIONS, WHOLE_LENGTH) if name in self.conditions and name in recorded]
        differs = any(recorded[name] != self.conditions[name] for name in names)
        return differs or recovers_differently(recorded, self.conditions)

    def where(self, *path: Any) -> str:
        """The file, line and key of a setting, or of the nearest one around it."""
        keys = (dotted(path[:length]) for length in range(len(path), 0, -1))
        return next((self.places[key] for key in keys if key in self.places), self.places[""])
