"""What stages and tasks have in common: each is a node of the run's graph, with a fingerprint and a folder."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from stagewise.config.sweeps import variant_name
from stagewise.config.tree import dotted
from stagewise.plan.rollbacks import recovers_otherwise
from stagewise.provenance.made_from import DivisionSettings

CERTAIN_CONDITIONS = ("track", "schedule")
"""The conditions that a result always depends on. The released fingerprints leave them out, and cannot change."""
WHOLE_LENGTH = "whole_length"
"""The condition that a stage's state at one step depends on, if anything has read the stage's length."""


def key_of(values: Mapping[str, str], name: str) -> str:
    return f"{variant_name(dict(values))}/{name}" if values else name


@dataclass(frozen=True)
class ComparisonContext:
    """What the config adds to the current code and data, when a stored result is compared with those."""

    writer: str = ""  # whose written files are no input: see `Result.writer`
    untracked: Collection[str] = ()  # paths
    division: DivisionSettings | None = None
    conditions: Mapping[str, str] = field(default_factory=dict)


class UsedResult(BaseModel):
    """The stage or task behind one `${result:...}`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    key: str
    fingerprint: str
    is_task: bool
    file: str = ""  # in its folder, if the reference goes on to name one


class Result(BaseModel):
    """One stage or task of one variant, with all that its jobs need. A saved plan stores these fields."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    KIND: ClassVar[str]

    name: str
    values: dict[str, str] = {}  # of its variant
    fingerprint: str  # the name of its folder
    declared: str = ""  # the same without what tells results of other code, data or conditions apart
    position: int = 0  # sorts a plan's results so that each comes after all that it depends on
    after: list[str] = []  # the keys of the results that it directly depends on
    conditions: dict[str, str]  # what else it may depend on; each stored result records those that it does
    snapshot: str | None = None  # in a saved plan, the archive of the source that its jobs run
    commit: str | None = None  # and the project's Git commit at that time
    places: dict[str, str]  # where keys were written, for the errors that only a job can find

    @property
    def variant(self) -> str:
        return variant_name(self.values)

    @property
    def key(self) -> str:
        """Its folder within the run's results, and its name in a job's command."""
        return key_of(self.values, self.name)

    @property
    def title(self) -> str:
        """How a sentence starts to speak of it."""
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
        """The jobs of all stages share the files that their code writes outside results/. A task has its own."""
        return ""

    @property
    def division(self) -> DivisionSettings | None:
        """Only a stage has one."""
        return None

    @property
    def comparison(self) -> ComparisonContext:
        return ComparisonContext(self.writer, division=self.division, conditions=self.conditions)

    def conflicts_with(self, recorded: Mapping[str, str]) -> bool:
        """Whether a stored result that depends on these conditions certainly is not this one."""
        names = [name for name in (*CERTAIN_CONDITIONS, WHOLE_LENGTH) if name in self.conditions and name in recorded]
        differs = any(recorded[name] != self.conditions[name] for name in names)
        return differs or recovers_otherwise(recorded, self.conditions)

    def where(self, *path: Any) -> str:
        """The file, line and key of a setting, or of the nearest one around it."""
        keys = (dotted(path[:length]) for length in range(len(path), 0, -1))
        return next((self.places[key] for key in keys if key in self.places), self.places[""])
