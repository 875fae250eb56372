"""The inputs of planning other than a stage's or task's settings: files, stored results, and the plan so far."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from stagewise.config.result_references import Reference, ResultUse
from stagewise.config.schema.settings import Settings, TaskSettings
from stagewise.config.schema.value_types import Split
from stagewise.config.search import Draw
from stagewise.config.stage_configs import StageConfig
from stagewise.config.tree import Node, dotted
from stagewise.config.untracked import values_at, with_untracked_values
from stagewise.config.variants import Variant
from stagewise.errors import StagewiseError
from stagewise.plan.choices import Choice
from stagewise.plan.fingerprints import digest
from stagewise.plan.results import UsedResult
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES, LocatedSource, Stage
from stagewise.plan.tasks import FILES, Task
from stagewise.plan.tracked_files import FileHasher
from stagewise.provenance.made_from import DivisionSettings

_CHECKED_WHEN_READ = ("vars", "trainer", "checkpoint", "track", "test")  # no job's error needs their location


@dataclass(frozen=True)
class StoredStage:
    """A stage that has been trained, in whole or in part."""

    fingerprint: str
    lineage: str
    is_done: bool
    built_on: list[str]
    fingerprinted: Mapping[str, Any]  # the settings that its fingerprint was computed from
    former_digests: Mapping[str, str]


ListStored = Callable[[], list[StoredStage]]


class UntrackedValues:
    """Chooses the values that untracked keys have in fingerprints.

    A key that was untracked from the start has none. A key that is listed later keeps the value that the stored result
    was trained with, so that the result keeps its fingerprint.
    """

    def __init__(self, list_stored: ListStored) -> None:
        self.stored = list_stored
        self.by_keys: dict[tuple[str, ...], list[tuple[dict[str, Any], list[StoredStage]]]] = {}

    @functools.cached_property
    def with_children(self) -> set[str]:
        return {fingerprint for stage in self.stored() for fingerprint in stage.built_on}

    def fingerprinted_settings(
        self, settings: Settings, parent: Settings | None, lineage_of: Callable[[Settings], str], length: object
    ) -> Settings:
        """Return the settings with the untracked values of the best-matching stored result, or else of `parent`."""
        if not settings.untracked:
            return settings
        inherited = values_at(parent.plain(), settings.untracked) if parent else {}
        matches = []
        for values, stages in self._grouped_by_values(tuple(settings.untracked)):
            fingerprinted = with_untracked_values(settings, values)
            lineage = lineage_of(fingerprinted)
            fingerprint = digest([lineage, length])
            for stage in stages:
                if stage.lineage == stage.former_digests.get(lineage, lineage):
                    is_this_stage = stage.fingerprint.partition("-")[0] == fingerprint
                    has_children = stage.fingerprint in self.with_children
                    rank = (is_this_stage and stage.is_done, stage.is_done, has_children, values == inherited)
                    matches.append((rank, fingerprinted))
        if not matches:
            return with_untracked_values(settings, inherited)
        return max(matches, key=lambda match: match[0])[1]

    def _grouped_by_values(self, keys: tuple[str, ...]) -> list[tuple[dict[str, Any], list[StoredStage]]]:
        if keys not in self.by_keys:
            groups = defaultdict(list)
            for stage in self.stored():
                groups[digest(values_at(stage.fingerprinted, keys))].append(stage)
            self.by_keys[keys] = [(values_at(stages[0].fingerprinted, keys), stages) for stages in groups.values()]
        return self.by_keys[keys]


@dataclass(frozen=True)
class FolderRequest:
    """The facts that decide which of the folders with the same fingerprint a stage or task gets."""

    fingerprint: str
    conditions: dict[str, str]
    key: str
    writer: str = ""  # see `Result.writer`
    untracked: Sequence[str] = ()  # dotted keys
    step_of: tuple[str, int] | None = None  # for a step of a stage: that stage's folder, and the step
    division: DivisionSettings | None = None
    unramped: str = ""  # see `Stage.unramped`
    settings: Settings | None = None  # of a stage


class StoredResults(Protocol):
    """What planning asks of the store."""

    @property
    def path(self) -> Path:
        """The directory that contains the result folders."""

    def folder_for(self, request: FolderRequest) -> str:
        """Return the folder whose result is valid for this request, or else a free one."""

    def versions_of(self, stage: Stage) -> dict[str, str]:
        """Choose the folders of the stage's evaluations and exports, in the form of `Stage.versions`."""

    def stages(self) -> list[StoredStage]: ...

    def evaluation_file(self, stage: Stage, split: Split) -> Path: ...

    def validation_of(self, stage: Stage) -> Mapping[str, float | None] | None:
        """Return the stage's validation metrics, or None if they are missing or will be measured again."""

    def divergence_of(self, stage: Stage) -> str | None:
        """Return the error, if the stage has diverged with the current code, data and settings."""

    def draws_of(self, choice: Choice) -> list[Draw] | None:
        """Return what a sampler's job has drawn, or None if it has not run."""

    def former_digests(
        self, fingerprinted: Settings, settings: Settings, lineage_of: Callable[..., str]
    ) -> tuple[Settings, dict[str, str]]:
        """Return the settings to fingerprint, and `Stage.former_digests`."""

    def task_fingerprint(self, parts: dict[str, Any], settings: TaskSettings) -> str:
        """Return the digest of `parts`, or the fingerprint under which an earlier release stored that task."""

    def locate(self, source: str) -> str | tuple[Path, list[Path]]:
        """Return the address of a remote source, or the checkpoint and files of a local one."""


def places_in(tree: Node) -> dict[str, str]:
    """By dotted key, where each setting was written."""
    return {dotted(path): str(node) for path, node in tree.walk() if not path or path[0] not in _CHECKED_WHEN_READ}


class PlanningContext:
    """This machine's files and stored results. Each is read only once for all variants of a config."""

    def __init__(self, stored: StoredResults) -> None:
        self.stored = stored
        self.locate = functools.cache(stored.locate)
        self.store_path = stored.path
        self.hasher = FileHasher()
        self.contents = functools.cache(self.hasher.contents)
        self.arrangement = functools.cache(self.hasher.arrangement)

    def folder_of(self, result: Stage | Task) -> str:
        """Return the folder with a result's files, relative to the working directory."""
        return _folder(self.store_path, result)

    def located(self, source: str, node: Node) -> LocatedSource:
        try:
            found = self.locate(source)
        except StagewiseError as error:
            raise node.error(f"is wrong: {error}") from None
        if isinstance(found, str):
            return LocatedSource(identity=found)
        checkpoint, files = found
        config = checkpoint.with_name(ADAPTER_CONFIG) if checkpoint.name in ADAPTER_FILES else None
        adapter_config = self.hasher.files([config]) if config and config.exists() else None
        return LocatedSource(identity=self.hasher.files(files), path=str(checkpoint), adapter_config=adapter_config)

    def tracked(self, patterns: list[str], tree: Node) -> list[str]:
        """The digests of all that `track` lists."""
        contents: set[str] = set()
        for index, pattern in enumerate(patterns):
            node = tree.nearest("track", index)
            try:
                found = self.contents(pattern)
            except OSError as error:
                raise node.error(f"cannot be read: {error.filename}: {error.strerror}.") from None
            if not found:
                raise node.error(f'is "{pattern}", which matches no file. Paths start at the working directory.')
            contents.update(found)
        return sorted(contents)

    def track_condition(self, patterns: list[str], tree: Node) -> dict[str, str]:
        """Return the `track` condition, a digest of the tracked files' names and contents; empty without any."""
        try:
            return {"track": self.arrangement(tuple(patterns))} if patterns else {}
        except OSError as error:
            raise tree.nearest("track").error(f"cannot be read: {error.filename}: {error.strerror}.") from None


def _folder(store_path: Path, result: Stage | Task) -> str:
    path = store_path / result.fingerprint
    return str(path / FILES if isinstance(result, Task) else path)


class PlannedResults:
    """The stages and tasks of one variant that have been planned so far."""

    def __init__(self, variant: Variant, store_path: Path, drawn_by: Sequence[str] = ()) -> None:
        self.variant = variant
        self.values = variant.values
        self.drawn_by = drawn_by  # the rule of its sampler, if any
        self.promoted_from: set[str] = set()  # the names of stages, as is the next
        self.diverged: set[str] = set()
        self.store_path = store_path
        self.stage_configs: dict[str, StageConfig] = {config.name: config for config in variant.stages}
        self.by_reference: dict[Reference, Stage | Task] = {}

    def add(self, result: Stage | Task) -> None:
        self.by_reference[Reference(result.name)] = result
        if isinstance(result, Stage):
            self.by_reference.update(
                {Reference(result.name, step): result.at_step(step) for step in result.needed_steps}
            )

    def for_whole_run(self, tasks: Iterable[Task]) -> "PlannedResults":
        """Return a copy with these tasks too, in which to plan a task that belongs to no variant."""
        scope = copy.copy(self)
        scope.values = {}
        scope.by_reference = {**self.by_reference, **{Reference(task.name): task for task in tasks}}
        return scope

    @property
    def tasks(self) -> list[Task]:
        return [result for result in self.by_reference.values() if isinstance(result, Task)]

    def stage(self, reference: Reference) -> Stage:
        result = self.by_reference[reference]
        assert isinstance(result, Stage)
        return result

    def keys(self, references: Iterable[Reference]) -> list[str]:
        return [self.by_reference[reference].key for reference in references]

    def folder(self, reference: Reference) -> str | None:
        """Return the folder for `${result:...}`, relative to the working directory, or None if not yet planned."""
        result = self.by_reference.get(reference)
        return None if result is None else _folder(self.store_path, result)

    def used(self, uses: Iterable[ResultUse]) -> list[UsedResult]:
        """Return the used results, skipping those that are not yet planned."""
        found = [(self.by_reference[use.reference], use.file) for use in uses if use.reference in self.by_reference]
        return [
            UsedResult(key=result.key, fingerprint=result.fingerprint, is_task=isinstance(result, Task), file=file)
            for result, file in found
        ]
