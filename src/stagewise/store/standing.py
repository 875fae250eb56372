"""Whether a stored result stands for today's code and data: by its own record, or because the user has kept it."""

import functools
import math
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from stagewise.provenance.data_files import DataFiles
from stagewise.provenance.edits import DataToday, edits_of_code, edits_of_data, finder_for
from stagewise.provenance.made_from import Code, DivisionSettings, Inputs, Kept, MadeFrom, Span
from stagewise.provenance.reachability import Reach
from stagewise.provenance.sources import Sources
from stagewise.provenance.watching import project_path, unwatched
from stagewise.store import atomic
from stagewise.store.attempts import attempts_at
from stagewise.store.corrected_faults import faults_of_evaluation, faults_of_stage
from stagewise.store.folders import StageFolder, Store
from stagewise.store.outputs import made_from_of
from stagewise.store.own_files import own_files
from stagewise.store.source_archives import read_archive, stored_code


@functools.cache
def _kept_list() -> TypeAdapter[list[Kept]]:
    return TypeAdapter(list[Kept])


@dataclass(frozen=True)
class StoredVersion:
    """A stage, a task, an evaluation or an export, as one version of the code and the data has made it."""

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
        """How long it took. Steps whose time an early release has not recorded are taken to be costly."""
        attempts = attempts_at(self.folder) if self.folder else []
        seconds = self.made_from.seconds + sum(attempt.seconds for attempt in attempts)
        is_of_format_1 = not any(span.hardware for span in self.made_from.spans)
        return math.inf if is_of_format_1 and not seconds and self.folder and self.folder.record().step else seconds

    def kept(self) -> list[Kept]:
        """The decisions that still hold. One ends when the stage goes on, and its record then has a new span."""
        with suppress(OSError, ValueError):
            decisions = _kept_list().validate_json(self.kept_file.read_bytes())
            return [kept for kept in decisions if kept.instead_of == self.last_span.identity]
        return []

    def faults(self) -> list[str]:
        """Those of an earlier release that it can be seen to rest on."""
        if self.folder:
            return faults_of_stage(self.folder)
        if self.path.parents[1].name != "evaluations":
            return []
        return faults_of_evaluation(Store(self.path.parents[4]).folder(self.path.parents[2].name), self.path)

    def faults_not_kept(self) -> list[str]:
        """A decision about a fault holds also after the stage has gone on."""
        faults = self.faults()
        with suppress(OSError, ValueError):
            decisions = _kept_list().validate_json(self.kept_file.read_bytes()) if faults else []
            return [fault for fault in faults if not any(fault in kept.edits for kept in decisions)]
        return faults

    @property
    def last_span(self) -> Span:
        """An empty one for an evaluation of format 1."""
        return self.made_from.spans[-1] if self.made_from.spans else Span()

    def save_kept(self, decisions: list[Kept]) -> None:
        atomic.write_text(self.kept_file, _kept_list().dump_json(decisions, indent=2).decode() + "\n")


def result_folders(store: Store) -> list[str]:
    """The paths under which nothing is data."""
    roots = (store.root, Store().root)
    return list({project_path(str(path)) for root in roots for path in (root, os.path.realpath(root))})


class Today:
    """The code in `sources`, and the data on the disk."""

    def __init__(self, store: Store, sources: Sources) -> None:
        self.store = store
        self.sources = sources
        self.read_archive = functools.partial(read_archive, store)
        self._edits_of_code: dict[str, list[str]] = {}
        self._data: dict[str, DataToday] = {}

    def _data_of(self, writer: str) -> DataToday:
        if writer not in self._data:
            self._data[writer] = DataToday(DataFiles(own_files(self.store, writer), result_folders(self.store)))
        return self._data[writer]

    def code_edits(self, code: Code) -> list[str]:
        key = code.model_dump_json()
        if key not in self._edits_of_code:
            with unwatched():
                self._edits_of_code[key] = edits_of_code(code, self.sources, self.read_archive)
        return self._edits_of_code[key]

    def data_edits(self, inputs: Inputs, writer: str = "", untracked: Collection[str] = ()) -> list[str]:
        with unwatched():
            return edits_of_data(inputs, self._data_of(writer).version_of(inputs, untracked)) if inputs.data else []

    def edits(
        self,
        inputs: Inputs,
        writer: str = "",
        untracked: Collection[str] = (),
        *,
        division: DivisionSettings | None = None,
    ) -> list[str]:
        """A phrase for each definition and each file that differs from these, and for another `division`."""
        before = inputs.division
        of_division = before.edits_to(before.under(division)) if before and division else []
        return [*self.code_edits(inputs.code), *self.data_edits(inputs, writer, untracked), *of_division]

    def own_edits(
        self,
        version: StoredVersion,
        writer: str = "",
        untracked: Collection[str] = (),
        *,
        division: DivisionSettings | None = None,
    ) -> list[str]:
        """Those since its last span, whether it was kept over them or not."""
        spans = version.made_from.spans
        return self.edits(spans[-1], writer, untracked, division=division) if spans else []

    def outdating(
        self,
        version: StoredVersion,
        writer: str = "",
        untracked: Collection[str] = (),
        *,
        division: DivisionSettings | None = None,
    ) -> list[str]:
        """The edits by which it is outdated; empty if it stands."""
        edits = self.own_edits(version, writer, untracked, division=division)
        is_kept = edits and any(not self.edits(kept, writer, untracked, division=division) for kept in version.kept())
        return [*([] if is_kept else edits), *version.faults_not_kept()]

    def current(self, inputs: Inputs, writer: str = "", *, division: DivisionSettings | None = None) -> Inputs:
        """Today's version of the same code and data."""
        find = finder_for(inputs.code, self.sources, self.read_archive)
        roots = inputs.code.roots or [f"{name}:*" for name in inputs.code.modules]  # format 1 recorded none
        reach = Reach(find, roots, inputs.code.modules)
        with_data = self._data_of(writer).version_of(inputs)
        divided = inputs.division.under(division) if inputs.division and division else inputs.division
        return with_data.model_copy(update={"code": stored_code(self.store, self.sources, reach), "division": divided})

    def keep(self, version: StoredVersion, writer: str = "", *, division: DivisionSettings | None = None) -> None:
        """Let it stand for today's code and data too."""
        if edits := self.outdating(version, writer, division=division):
            span, edits = version.last_span, list(dict.fromkeys([*edits, *version.faults()]))
            decision = Kept(
                **dict(self.current(span, writer, division=division)), instead_of=span.identity, edits=edits
            )
            version.save_kept([*version.kept(), decision])

    def stop_keeping(
        self, version: StoredVersion, writer: str = "", *, division: DivisionSettings | None = None
    ) -> None:
        decisions = version.kept()
        if len(others := [kept for kept in decisions if self.edits(kept, writer, division=division)]) < len(decisions):
            version.save_kept(others)
