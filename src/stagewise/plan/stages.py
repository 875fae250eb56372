"""The plan: a config's stages, each with its fingerprints and its parent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Split
from stagewise.config.sweeps import variant_name
from stagewise.config.tree import dotted
from stagewise.plan.fingerprints import digest, evaluation_parts

CERTAIN_ASPECTS = ("track", "schedule")
"""The aspects that a result always depends on. The released fingerprints leave them out, and cannot change."""


class LocatedSource(BaseModel):
    """Weights from outside the run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    identity: str  # a digest of the contents, or the address that they are fetched from
    path: str | None = None  # if they are local


class Stage(BaseModel):
    """One stage of one variant, with all that its jobs need. A saved plan stores these fields."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    values: dict[str, str] = {}  # of its variant
    settings: Settings
    fingerprint: str
    lineage: str  # shared by stages that differ only in their length
    earlier: list[str] = []  # the fingerprints of the stages before it
    sources: dict[str, str] = {}  # the fingerprints behind the `stage:<name>` entries of `init`
    files: dict[str, LocatedSource] = {}  # the other sources of `init` and `continue`
    blocks: str | None = None  # the identity of its fitted blocks
    blocks_from: str | None = None  # the fingerprint of the stage that it takes them from
    fit_shared_with: list[int] = []  # the seeds of the other members of its ensemble, which take the same blocks
    length_readers: list[str] = []  # the dotted keys that refer to its length
    start: int | None = None
    last: bool = False
    run: str = ""  # the config's name
    curriculum: str = ""  # equal for the stages that loggers show as one run
    aspects: dict[str, str]  # what else a result may depend on; each result records those that it does
    places: dict[str, str]  # where keys were written, for the errors that only a job can find

    @property
    def variant(self) -> str:
        return variant_name(self.values)

    @property
    def key(self) -> str:
        """Its folder within the run's results, and its name in a job's command."""
        return f"{self.variant}/{self.name}" if self.values else self.name

    @property
    def parent(self) -> str | None:
        """The fingerprint of the stage that it continues."""
        return self.earlier[-1] if self.earlier else None

    @property
    def built_on(self) -> list[str]:
        """The fingerprints of all stages whose weights it starts from."""
        parents = [self.parent] if self.parent else []
        return list(dict.fromkeys([*parents, *self.sources.values()]))

    @property
    def fits_blocks(self) -> bool:
        return bool(self.blocks) and not self.blocks_from

    @property
    def certain_aspects(self) -> dict[str, str]:
        return {name: value for name, value in self.aspects.items() if name in CERTAIN_ASPECTS}

    def reads_length(self, key: str) -> bool:
        """Whether the setting at this dotted key refers to `${steps}` or `${epochs}`."""
        return reads_length(self.length_readers, key)

    def conflicts_with(self, relied_on: Mapping[str, str]) -> bool:
        """Whether a result that relied on these aspects certainly is not this stage's."""
        return any(relied_on.get(name, value) != value for name, value in self.certain_aspects.items())

    def evaluation(self, split: Split) -> str:
        """The fingerprint of its evaluation on a split."""
        return digest(evaluation_parts(self.settings, split))

    def where(self, *path: Any) -> str:
        """The file, line and key of a setting, or of the nearest one around it."""
        keys = (dotted(path[:length]) for length in range(len(path), 0, -1))
        return next((self.places[key] for key in keys if key in self.places), self.places[""])


def reads_length(readers: list[str], key: str) -> bool:
    """Whether one of the dotted keys in `readers` is `key`, lies within it or holds it."""
    return any(f"{reader}.".startswith(f"{key}.") or key.startswith(f"{reader}.") for reader in readers)


def scheduler_key(optimizer_name: str) -> str:
    """The dotted key of an optimizer's scheduler. The only optimizer has an empty name."""
    return f"optimizers.{optimizer_name}.scheduler" if optimizer_name else "scheduler"


class Plan(BaseModel):
    """All stages of a run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    stages: list[Stage]  # variant by variant, then the ensembles

    def stage(self, key: str) -> Stage:
        return next(stage for stage in self.stages if stage.key == key)

    def variants(self) -> dict[str, list[Stage]]:
        """The stages of each variant, by its name."""
        found: dict[str, list[Stage]] = {}
        for stage in self.stages:
            found.setdefault(stage.variant, []).append(stage)
        return found
