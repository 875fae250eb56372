"""Chooses among the results with the same fingerprint, which are stored as <fingerprint>, <fingerprint>-2..."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from stagewise.config.ramps import BATCH_SIZE
from stagewise.config.untracked import values_at
from stagewise.errors import StagewiseError
from stagewise.nested import tree_leaves
from stagewise.plan.planning_context import FolderRequest
from stagewise.plan.results import ComparisonContext
from stagewise.plan.rollbacks import RECOVERY, recovers_differently
from stagewise.plan.shared_steps import ramp_differences, shared_until
from stagewise.provenance.edits import edits_between
from stagewise.provenance.made_from import DivisionSettings
from stagewise.provenance.watching import project_path
from stagewise.store.folders import Store
from stagewise.store.migrations import format_1
from stagewise.store.validity import CurrentInputs, StoredVersion

_FOUND_BY_TRAINING = ("validation", "length")  # only training shows whether a result depends on these


def _names_for(fingerprint: str) -> Iterator[str]:
    return itertools.chain([fingerprint], (f"{fingerprint}-{number}" for number in itertools.count(2)))


def _by_fingerprint(folder: Path) -> dict[str, list[str]]:
    found = defaultdict(list)
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):  # noqa: PTH208
            fingerprint, _, number = name.partition("-")
            if not number or number.isdigit():
                found[fingerprint].append(name)
    return dict(found)


def agrees(recorded: Mapping[str, str], conditions: Mapping[str, str]) -> bool:
    """Whether a result that has recorded these conditions stands for a config with `conditions`."""
    others = (conditions.get(name, value) == value for name, value in recorded.items() if name != RECOVERY)
    return all(others) and not recovers_differently(recorded, conditions)


class VersionChooser:
    """Chooses the folders for one plan. `keeps_outdated` reuses outdated results, and lists them in `outdated`."""

    def __init__(
        self, store: Store, current_inputs: CurrentInputs, run: str, *, keeps_outdated: bool, honours_redo: bool = True
    ) -> None:
        self.store = store
        self.current_inputs = current_inputs
        self.run = run
        self.keeps_outdated = keeps_outdated
        self.honours_redo = honours_redo
        self.outdated: dict[Path, list[str]] = {}  # by folder or output, the edits
        self.listing = functools.cache(_by_fingerprint)
        self.version_in = functools.cache(lambda name: StoredVersion.in_folder(store.folder(name)))
        self.record_in = functools.cache(lambda name: store.folder(name).record())
        self.planned: dict[str, dict[str, str]] = {}  # by folder, the conditions of this plan's result in it
        self.divisions: dict[str, DivisionSettings | None] = {}  # by folder, how that result divides its batches

    def is_stored(self, name: str) -> bool:
        return name in self.listing(self.store.path).get(name.partition("-")[0], ())

    def folder_for(self, request: FolderRequest) -> str:
        certain = {name: value for name, value in request.conditions.items() if name not in _FOUND_BY_TRAINING}

        def fits(name: str) -> bool:
            recorded = self.version_in(name).made_from.conditions if self.is_stored(name) else {}
            # Only training shows whether the result depends on how the batch is divided.
            is_judged = self.is_stored(name) and self.version_in(name).has_work
            if not is_judged and self.divisions.get(name, request.division) != request.division:
                return False
            if is_judged and not self._has_same_ramps(name, request):
                return False
            return self.planned.get(name, certain) == certain and agrees(recorded, request.conditions)

        stored = [
            self.version_in(name)
            for name in (*self._stored_names(request), *self._with_other_ramps(request))
            if fits(name)
        ]
        link = self.store.root / self.run / request.key
        edits = {version.path: self._outdating(version, request) for version in stored}
        chosen = self._choose(stored, edits, link, can_be_kept=request.step_of is None)
        free = (name for name in _names_for(request.fingerprint) if fits(name) and self.store.path / name not in edits)
        name = chosen.path.name if chosen else next(free)
        self.planned[name] = certain
        self.divisions.setdefault(name, request.division)
        return name

    def _stored_names(self, request: FolderRequest) -> list[str]:
        names = self.listing(self.store.path).get(request.fingerprint, [])
        claims = format_1.claims_folder(self.store.path)
        if not names and request.fingerprint not in self.listing(claims):
            return []
        former = format_1.former_folders(
            claims,
            request.fingerprint,
            request.conditions,
            lambda name: self.version_in(name).made_from.conditions,
        )
        return [*names, *filter(self.is_stored, former)]

    def _with_other_ramps(self, request: FolderRequest) -> list[str]:
        """Return the finished stages that differ only in their ramps. They may have ended before those differ.

        Without ramps, one is looked for only where the config does not tell at which step the stage ends.
        """
        settings = request.settings
        if settings is None or not (settings.ramps or settings.monitors or settings.epochs or settings.tokens):
            return []
        names = self._finished_by_unramped.get(request.unramped, [])
        return [name for name in names if name.partition("-")[0] != request.fingerprint]

    @functools.cached_property
    def _finished_by_unramped(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for folder in self.store.all_folders():
            with suppress(StagewiseError):  # a damaged or newer folder of an unrelated stage
                if (record := folder.record()).state == "done":
                    found[record.unramped or folder.fingerprint.partition("-")[0]].append(folder.fingerprint)
        return found

    def _has_same_ramps(self, name: str, request: FolderRequest) -> bool:
        """Whether the folder was trained with the requested ramps, or has finished before they differ."""
        if request.settings is None:
            return True
        record = self.record_in(name)
        if record.declared == request.fingerprint or not (record.ramps or request.settings.ramps):
            return True
        differences = ramp_differences(record.ramps, record.held, request.settings, record.start)
        reached = record.reached or record.step or 0
        if BATCH_SIZE in differences and request.settings.epochs and record.length_was_read:
            return record.state == "done" and record.ended_by == "its length" and shared_until(differences) > reached
        return record.state == "done" and all(
            step >= reached + (key == BATCH_SIZE) for key, step in differences.items()
        )

    def _outdating(self, version: StoredVersion, request: FolderRequest) -> list[str]:
        if request.step_of and self.version_in(request.step_of[0]).has_work:
            whole, step = request.step_of
            own, of_whole = version.made_from.span_of(step), self.version_in(whole).made_from.span_of(step)
            return edits_between(own, of_whole, self.current_inputs.read_archive) if own and of_whole else []
        untracked = []
        if request.untracked and version.folder:  # a key may have been added to `untracked` since
            values = tree_leaves(values_at(version.folder.stored_settings(), request.untracked))
            untracked = [project_path(os.path.expanduser(text)) for text in values if text and isinstance(text, str)]  # noqa: PTH111
        context = ComparisonContext(request.writer, untracked, request.division, request.conditions)
        return self.current_inputs.outdating(version, context)

    def version_of(self, output: Path) -> str:
        """Return the version suffix of an evaluation's or export's folder. `output` is the path without a suffix."""
        group, fingerprint = output.parents[1], output.parent.name
        names = self.listing(group).get(fingerprint, [])
        stored = [StoredVersion.of_output(group / name / output.name) for name in names]
        edits = {version.path: self.current_inputs.outdating(version) for version in stored}
        chosen = self._choose(stored, edits, group.parent / output.name)
        free = (name for name in _names_for(fingerprint) if name not in names)
        return (chosen.path.parent.name if chosen else next(free)).removeprefix(fingerprint)

    def _choose(
        self, stored: list[StoredVersion], edits: Mapping[Path, list[str]], link: Path, *, can_be_kept: bool = True
    ) -> StoredVersion | None:
        """Return a valid version, preferably one with work in it. The others are empty, or reserved by `redo`."""
        up_to_date = [version for version in stored if not edits[version.path]]
        decided = [one for one in up_to_date if one.has_work or (one.made_from.spans and self.honours_redo)]
        outdated = [version for version in stored if edits[version.path] and version.has_work]
        if decided:
            return (
                decided[0]
                if len(decided) == 1
                else max(decided, key=lambda one: (_usefulness(one), _is_linked(one, link)))
            )
        if outdated and self.keeps_outdated and can_be_kept:
            closest = max(
                outdated, key=lambda one: (_is_linked(one, link), -len(edits[one.path]), one.path.stat().st_mtime)
            )
            self.outdated[closest.path] = edits[closest.path]
            return closest
        return next(iter(up_to_date), None)


def _is_linked(version: StoredVersion, link: Path) -> bool:
    return link.resolve().is_relative_to(version.path.resolve())


def _usefulness(version: StoredVersion) -> tuple[bool, bool, bool, bool, int]:
    record = version.folder.record() if version.folder else None
    is_done = record is None or record.state == "done"
    is_done_here = is_done and not (version.folder and version.folder.placeholder_mark.exists())
    return version.has_work, is_done, is_done_here, not version.kept(), (record and record.step) or 0


def free_version(folder: Path) -> Path:
    """Return an unused sibling folder for another result with the same fingerprint."""
    names = _names_for(folder.name.partition("-")[0])
    return next(path for path in map(folder.with_name, names) if not path.exists())
