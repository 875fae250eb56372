"""What planning looks at beside a stage's or task's own settings: files, stored results, and the plan so far."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stagewise.config.result_references import Reference, ResultUse
from stagewise.config.stage_configs import StageConfig
from stagewise.config.tree import Node, dotted
from stagewise.config.variants import Variant
from stagewise.errors import StagewiseError
from stagewise.plan.results import UsedResult
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES, LocatedSource, Stage
from stagewise.plan.tasks import FILES, Task
from stagewise.plan.tracked_files import FileHasher
from stagewise.plan.untracked_values import StoredStage
from stagewise.provenance.made_from import DivisionSettings

_CHECKED_WHEN_READ = ("vars", "trainer", "checkpoint", "track", "test")  # no job's error needs their location


@dataclass(frozen=True)
class FolderRequest:
    """What decides which of the folders with one fingerprint a stage or a task gets."""

    fingerprint: str
    conditions: dict[str, str]
    key: str
    writer: str = ""  # as `Result` has it
    untracked: Sequence[str] = ()  # its keys
    step_of: tuple[str, int] | None = None  # for a step of a stage: that stage's folder, and the step
    division: DivisionSettings | None = None


class StoredResults(Protocol):
    """What planning asks of the store."""

    @property
    def path(self) -> Path:
        """It holds the folders."""

    def folder_for(self, request: FolderRequest) -> str:
        """The name of the folder whose result stands for this run, or else of a free one."""

    def versions_of(self, stage: Stage) -> dict[str, str]:
        """The same for its evaluations and exports, as `Stage.versions` holds it."""

    def stages(self) -> list[StoredStage]: ...

    def tasks(self) -> Mapping[str, object]:
        """By fingerprint, the settings of each finished task."""

    def locate(self, source: str) -> str | tuple[Path, list[Path]]:
        """The address that a source is fetched from; or the checkpoint that it stands for, and its files."""


def places_in(tree: Node) -> dict[str, str]:
    """By dotted key, where each setting was written."""
    return {dotted(path): str(node) for path, node in tree.walk() if not path or path[0] not in _CHECKED_WHEN_READ}


class Surroundings:
    """This machine's files and stored results. Each is read only once for all variants of a config."""

    def __init__(self, stored: StoredResults) -> None:
        self.stored = stored
        self.stored_tasks = functools.cache(stored.tasks)
        self.locate = functools.cache(stored.locate)
        self.store_path = stored.path
        self.hasher = FileHasher()
        self.contents = functools.cache(self.hasher.contents)
        self.arrangement = functools.cache(self.hasher.arrangement)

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
        """Which tracked file has which contents; empty if nothing is tracked."""
        try:
            return {"track": self.arrangement(tuple(patterns))} if patterns else {}
        except OSError as error:
            raise tree.nearest("track").error(f"cannot be read: {error.filename}: {error.strerror}.") from None


class PlannedResults:
    """The stages and tasks of one variant that have their fingerprints so far."""

    def __init__(self, variant: Variant, store_path: Path) -> None:
        self.variant = variant
        self.store_path = store_path
        self.stage_configs: dict[str, StageConfig] = {config.name: config for config in variant.stages}
        self.by_reference: dict[Reference, Stage | Task] = {}

    def add(self, result: Stage | Task) -> None:
        self.by_reference[Reference(result.name)] = result
        if isinstance(result, Stage):
            self.by_reference.update(
                {Reference(result.name, step): result.at_step(step) for step in result.needed_steps}
            )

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
        """What `${result:...}` gives, relative to the working directory. Nothing but the fingerprint decides it."""
        result = self.by_reference.get(reference)
        if result is None:
            return None
        path = self.store_path / result.fingerprint
        return str(path / FILES if isinstance(result, Task) else path)

    def used(self, uses: Iterable[ResultUse]) -> list[UsedResult]:
        """Those of the results that are planned."""
        found = [(self.by_reference[use.reference], use.file) for use in uses if use.reference in self.by_reference]
        return [
            UsedResult(key=result.key, fingerprint=result.fingerprint, is_task=isinstance(result, Task), file=file)
            for result, file in found
        ]
