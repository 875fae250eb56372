"""What planning looks at beside a stage's or task's own settings: files, stored results, and the plan so far."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from stagewise.config.result_references import Reference, ResultUse
from stagewise.config.stage_configs import StageConfig
from stagewise.config.tree import Node, dotted
from stagewise.config.variants import Variant
from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest
from stagewise.plan.results import CERTAIN_ASPECTS, WHOLE_LENGTH, UsedResult
from stagewise.plan.rollbacks import RECOVERY, recovers_otherwise
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES, LocatedSource, Stage
from stagewise.plan.tasks import FILES, Task
from stagewise.plan.tracked_files import FileHasher

_CHECKED_WHEN_READ = ("vars", "trainer", "checkpoint", "track", "test")  # no job's error needs their location

ReliedOn = Callable[[str], Mapping[str, str]]
"""For a fingerprint, the aspects on which its stored result turned out to depend."""
ListTasks = Callable[[], Mapping[str, object]]
"""By fingerprint, the settings of each finished task."""
Locate = Callable[[str], str | tuple[Path, list[Path]]]
"""For a source, the address it is fetched from; or the checkpoint it stands for, and that checkpoint's files."""


def places_in(tree: Node) -> dict[str, str]:
    """By dotted key, where each setting was written."""
    return {dotted(path): str(node) for path, node in tree.walk() if not path or path[0] not in _CHECKED_WHEN_READ}


class Surroundings:
    """This machine's files and stored results. Each is read only once for all variants of a config."""

    def __init__(self, relied_on: ReliedOn, locate: Locate, list_tasks: ListTasks, store_path: Path) -> None:
        self.stored_tasks = functools.cache(list_tasks)
        self.relied_on = functools.cache(relied_on)
        self.locate = functools.cache(locate)
        self.store_path = store_path
        self.hasher = FileHasher()
        self.contents = functools.cache(self.hasher.contents)
        self.arrangement = functools.cache(self.hasher.arrangement)
        self.claims: dict[str, dict[str, str]] = {}  # by fingerprint, what this plan's own results may rely on
        self.recoveries: dict[str, str | None] = {}  # and the `recovery` with which it would make them

    def unclaimed(self, fingerprint: str, aspects: dict[str, str]) -> str:
        """Step aside from a result that depended on an aspect which is now set differently.

        Whether a user's module steers by its validation, or reads its length, cannot be told without running it.
        """
        while True:
            claimed = {**self.claims.get(fingerprint, {}), **self.relied_on(fingerprint)}
            claimed.pop(RECOVERY, None)
            differing = {name: aspects[name] for name, value in claimed.items() if aspects.get(name, value) != value}
            differing.update(self._other_recovery(fingerprint, aspects))
            if not differing:
                self.recoveries[fingerprint] = aspects.get(RECOVERY)
                names = (*CERTAIN_ASPECTS, WHOLE_LENGTH)
                self.claims[fingerprint] = {name: aspects[name] for name in names if name in aspects}
                return fingerprint
            fingerprint = digest([fingerprint, differing])

    def _other_recovery(self, fingerprint: str, aspects: dict[str, str]) -> dict[str, str]:
        """A stored result leads all settings aside to the same next folder, so that those which agree share it."""
        recovery = aspects.get(RECOVERY)
        if self.recoveries.get(fingerprint, recovery) != recovery:  # what either will do is not known yet
            return {RECOVERY: recovery or "none"}
        if recovers_otherwise(self.relied_on(fingerprint), aspects):
            return {RECOVERY: "other" if recovery else "none"}
        return {}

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

    def track_aspect(self, patterns: list[str], tree: Node) -> dict[str, str]:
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
