"""The plan: a config's stages, each with its fingerprints and its parent."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from stagewise.config.schema import Settings, Split
from stagewise.config.stages import STAGE_SOURCE, Config, StageConfig, safe_name
from stagewise.config.tree import dotted
from stagewise.plan.fingerprints import digest, evaluation_parts, training_parts, validation_identity
from stagewise.plan.tracking import Tracker

_OBJECTS = ("model", "data", "loader", "loss", "metrics", "optimizer", "scheduler", "callbacks")
_PLACED = (*_OBJECTS, "trainable", "frozen", "init", "until_step", "resources", "validation")

ReliedOn = Callable[[str], Mapping[str, str]]
"""For a fingerprint, the aspects on which its stored result turned out to depend."""


class Stage(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    settings: Settings
    fingerprint: str
    lineage: str  # shared by stages that differ only in their length
    parent: str | None  # a fingerprint
    sources: dict[str, str]  # the fingerprints behind the `stage:<name>` entries of `init`
    start: int | None
    aspects: dict[str, str]  # settings that count only if training turns out to depend on them
    places: dict[str, str]  # where keys were written, for the errors that only a job can find

    @property
    def built_on(self) -> list[str]:
        return list(dict.fromkeys([*([self.parent] if self.parent else []), *self.sources.values()]))

    def evaluation(self, split: Split) -> str:
        return digest(evaluation_parts(self.settings, split))

    def where(self, *path: Any) -> str:
        """The file, line and key of a setting, or of the nearest one around it."""
        keys = (dotted(path[:length]) for length in range(len(path), 0, -1))
        return next((self.places[key] for key in keys if key in self.places), self.places[""])


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    stages: list[Stage]

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)


def make_plan(config: Config, relied_on: ReliedOn) -> Plan:
    tracker = Tracker()
    stages: list[Stage] = []
    for stage in config.stages:
        stages.append(_stage(stage, stages, tracker, relied_on))
    return Plan(name=config.name, stages=stages)


def _stage(config: StageConfig, earlier: list[Stage], tracker: Tracker, relied_on: ReliedOn) -> Stage:
    settings = config.settings
    by_name = {stage.name: stage.fingerprint for stage in earlier}
    sources = {init.source: by_name[safe_name(init.source.removeprefix(STAGE_SOURCE))] for init in settings.init}
    parts = training_parts(settings)
    if earlier:
        parts["parent"] = earlier[-1].fingerprint
    else:
        parts.pop("handoff", None)
    if settings.init:
        parts["init"] = [
            {**init.model_dump(exclude_defaults=True), "source": sources[init.source]} for init in settings.init
        ]
    if settings.track:
        parts["track"] = _tracked(config, tracker)

    written = settings.model_dump(include={"until_step", "steps", "epochs"}, exclude_none=True)
    known = config.start is not None and config.end is not None
    length = {"steps": (config.end or 0) - (config.start or 0)} if known else written
    lineage = digest(parts)
    aspects = {"validation": validation_identity(settings), "length": digest(written)}
    return Stage(
        name=config.name,
        settings=settings,
        fingerprint=_unclaimed(digest([lineage, length]), aspects, relied_on),
        lineage=lineage,
        parent=parts.get("parent"),
        sources=sources,
        start=config.start,
        aspects=aspects,
        places={dotted(path): str(node) for path, node in config.tree.walk() if not path or path[0] in _PLACED},
    )


def _unclaimed(fingerprint: str, aspects: dict[str, str], relied_on: ReliedOn) -> str:
    """Step aside from a result that depended on an aspect which this stage sets differently.

    Whether a user's module steers by its validation metrics cannot be told without running it.
    """
    while differing := {
        name: aspects[name] for name, value in relied_on(fingerprint).items() if aspects[name] != value
    }:
        fingerprint = digest([fingerprint, differing])
    return fingerprint


def _tracked(config: StageConfig, tracker: Tracker) -> list[str]:
    contents: set[str] = set()
    for index, pattern in enumerate(config.settings.track):
        node = config.tree.nearest("track", index)
        try:
            found = tracker.contents(pattern)
        except OSError as error:
            raise node.error(f"cannot be read: {error.filename}: {error.strerror}.") from None
        if not found:
            raise node.error(f'is "{pattern}", which matches no file. Paths start at the working directory.')
        contents.update(found)
    return sorted(contents)
