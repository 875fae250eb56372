"""Decides whether a stored result is valid for the current code and data, by its record or by `stagewise keep`."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from stagewise.plan.results import ComparisonContext, Result
from stagewise.provenance.edits import CurrentData, edits_of_code, edits_of_data, finder_for
from stagewise.provenance.made_from import Code, Inputs, Kept, MadeFrom, Span
from stagewise.provenance.reachability import Reach
from stagewise.provenance.sources import Sources
from stagewise.provenance.watching import unwatched
from stagewise.store import atomic
from stagewise.store.attempts import attempts_at
from stagewise.store.folders import StageFolder, Store
from stagewise.store.migrations import format_1
from stagewise.store.migrations.corrected_faults import faults_of_evaluation, faults_of_stage
from stagewise.store.outputs import made_from_of
from stagewise.store.own_files import FilesOfWriter
from stagewise.store.source_archives import read_archive, sources_of, stored_code

_DEFAULT = ComparisonContext()


@functools.cache
def _kept_list() -> TypeAdapter[list[Kept]]:
    return TypeAdapter(list[Kept])


@dataclass(frozen=True)
class StoredVersion:
    """A stage, task, evaluation or export, as produced by one version of the code and data."""

    path: Path
    made_from: MadeFrom
    kept_file: Path
    has_work: bool  # False for one that is only reserved
    folder: StageFolder | None = None

    @classmethod
    def in_folder(cls, folder: StageFolder) -> Self:
        return cls(folder.path, folder.made_from, folder.path / "kept.json", folder.has_work(), folder)

    @classmethod
    def of_output(cls, output: Path) -> Self:
        return cls(output, made_from_of(output), output.with_name(f".{output.name}.kept"), output.exists())

    def seconds(self) -> float:
        """Return the compute time; infinite for steps whose time was not recorded."""
        attempts = attempts_at(self.folder) if self.folder else []
        seconds = self.made_from.seconds + sum(attempt.seconds for attempt in attempts)
        is_unknown = not seconds and format_1.may_lack_times(self.made_from)
        return math.inf if is_unknown and self.folder and self.folder.record().step else seconds

    def kept(self) -> list[Kept]:
        """Return the `keep` decisions that still apply. One expires when the stage resumes and records a new span."""
        return [kept for kept in self.decisions() if kept.instead_of == self.last_span.identity]

    def decisions(self) -> list[Kept]:
        """Return all stored `keep` decisions."""
        with suppress(OSError, ValueError):
            return _kept_list().validate_json(self.kept_file.read_bytes())
        return []

    def faults(self, context: ComparisonContext) -> list[str]:
        """Describe the bugs of earlier releases that affected this result."""
        if self.folder:
            return faults_of_stage(self.folder, context.conditions)
        if self.path.parents[1].name != "evaluations":
            return []
        return faults_of_evaluation(Store(self.path.parents[4]).folder(self.path.parents[2].name), self.path)

    def faults_not_kept(self, context: ComparisonContext) -> list[str]:
        """Return the faults that no `keep` has accepted. Such a decision does not expire when the stage resumes."""
        faults = self.faults(context)
        decisions = self.decisions() if faults else []
        return [fault for fault in faults if not any(fault in kept.edits for kept in decisions)]

    @property
    def last_span(self) -> Span:
        """The last recorded span, or an empty one."""
        return self.made_from.spans[-1] if self.made_from.spans else Span()

    def save_kept(self, decisions: list[Kept]) -> None:
        atomic.write_text(self.kept_file, _kept_list().dump_json(decisions, indent=2).decode() + "\n")


class CurrentInputs:
    """The code in `sources`, and the data on the disk."""

    def __init__(self, store: Store, sources: Sources) -> None:
        self.store = store
        self.sources = sources
        self.read_archive = functools.partial(read_archive, store)
        self._edits_of_code: dict[str, list[str]] = {}
        self._data: dict[str, CurrentData] = {}

    @classmethod
    def of_job(cls, store: Store, result: Result) -> Self:
        """With the source that the result's jobs run."""
        return cls(store, sources_of(store, result))

    def _data_of(self, writer: str) -> CurrentData:
        if writer not in self._data:
            self._data[writer] = CurrentData(FilesOfWriter(self.store, writer).data_files())
        return self._data[writer]

    def code_edits(self, code: Code) -> list[str]:
        key = code.model_dump_json()
        if key not in self._edits_of_code:
            with unwatched():
                self._edits_of_code[key] = edits_of_code(code, self.sources, self.read_archive)
        return self._edits_of_code[key]

    def edits(self, inputs: Inputs, context: ComparisonContext = _DEFAULT) -> list[str]:
        """A phrase for each definition and file that differs from `inputs`, and for a batch divided differently."""
        before, found = inputs.division, list(self.code_edits(inputs.code))
        if inputs.data:
            with unwatched():
                found += edits_of_data(inputs, self._data_of(context.writer).version_of(inputs, context.untracked))
        return found + (before.edits_to(before.under(context.division)) if before and context.division else [])

    def own_edits(self, version: StoredVersion, context: ComparisonContext = _DEFAULT) -> list[str]:
        """Describe the edits since the result's last steps, whether or not the user has kept it."""
        return self.edits(version.last_span, context) if version.made_from.spans else []

    def outdating(self, version: StoredVersion, context: ComparisonContext = _DEFAULT) -> list[str]:
        """Why it is outdated; empty if it is up to date."""
        edits = self.own_edits(version, context)
        is_kept = edits and any(not self.edits(kept, context) for kept in version.kept())
        return [*([] if is_kept else edits), *version.faults_not_kept(context)]

    def current(self, inputs: Inputs, context: ComparisonContext) -> Inputs:
        """The current version of the same code and data."""
        find = finder_for(inputs.code, self.sources, self.read_archive)
        code = stored_code(self.store, self.sources, Reach(find, format_1.roots_of(inputs.code), inputs.code.modules))
        division = inputs.division.under(context.division) if inputs.division and context.division else inputs.division
        return self._data_of(context.writer).version_of(inputs).model_copy(update={"code": code, "division": division})

    def keep(self, version: StoredVersion, context: ComparisonContext) -> None:
        """Record that it is valid for the current code and data too."""
        if edits := self.outdating(version, context):
            span, edits = version.last_span, list(dict.fromkeys([*edits, *version.faults(context)]))
            decision = Kept(**dict(self.current(span, context)), instead_of=span.identity, edits=edits)
            version.save_kept([*version.kept(), decision])

    def stop_keeping(self, version: StoredVersion, context: ComparisonContext) -> None:
        decisions = version.kept()
        if len(others := [kept for kept in decisions if self.edits(kept, context)]) < len(decisions):
            version.save_kept(others)
