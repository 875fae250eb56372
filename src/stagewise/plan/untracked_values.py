"""Chooses the values with which a stage's untracked keys stand in its fingerprint.

A key that is listed from the start has none. One that is added to the list later keeps the value that the stored result
was trained with, so that result keeps its fingerprint.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.untracked import values_at, with_untracked_values
from stagewise.plan.fingerprints import digest


@dataclass(frozen=True)
class StoredStage:
    """A stage that has been trained, in whole or in part."""

    fingerprint: str
    lineage: str
    is_done: bool
    built_on: list[str]
    counted: Mapping[str, Any]  # the settings that its fingerprint stands for
    former_digests: Mapping[str, str]


ListStored = Callable[[], list[StoredStage]]


class UntrackedValues:
    """Reads the stored stages only if a config has untracked keys, and then once."""

    def __init__(self, list_stored: ListStored) -> None:
        self.stored = functools.cache(list_stored)
        self.by_keys: dict[tuple[str, ...], list[tuple[dict[str, Any], list[StoredStage]]]] = {}

    @functools.cached_property
    def with_children(self) -> set[str]:
        return {fingerprint for stage in self.stored() for fingerprint in stage.built_on}

    def counted_settings(
        self, settings: Settings, parent: Settings | None, lineage_of: Callable[[Settings], str], length: object
    ) -> Settings:
        """With the values of the most useful stored result. Failing that, with those that `parent` counts with."""
        if not settings.untracked:
            return settings
        inherited = values_at(parent.plain(), settings.untracked) if parent else {}
        matches = []
        for values, stages in self._grouped_by_values(tuple(settings.untracked)):
            counted = with_untracked_values(settings, values)
            lineage = lineage_of(counted)
            fingerprint = digest([lineage, length])
            for stage in stages:
                if stage.lineage == stage.former_digests.get(lineage, lineage):
                    is_this_stage = stage.fingerprint.partition("-")[0] == fingerprint
                    has_children = stage.fingerprint in self.with_children
                    rank = (is_this_stage and stage.is_done, stage.is_done, has_children, values == inherited)
                    matches.append((rank, counted))
        if not matches:
            return with_untracked_values(settings, inherited)
        return max(matches, key=lambda match: match[0])[1]

    def _grouped_by_values(self, keys: tuple[str, ...]) -> list[tuple[dict[str, Any], list[StoredStage]]]:
        if keys not in self.by_keys:
            groups = defaultdict(list)
            for stage in self.stored():
                groups[digest(values_at(stage.counted, keys))].append(stage)
            self.by_keys[keys] = [(values_at(stages[0].counted, keys), stages) for stages in groups.values()]
        return self.by_keys[keys]
