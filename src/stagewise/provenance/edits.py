"""Compares a result's recorded code and data with the current ones."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping

from stagewise.file_digests import text_digest
from stagewise.provenance.data_files import (
    LISTING,
    MISSING,
    MIXED,
    PATTERN,
    DataFiles,
    OwnFiles,
    by_file,
    digest_of,
    path_of,
)
from stagewise.provenance.made_from import Code, Inputs
from stagewise.provenance.reachability import Find, Module, Reach, code_changes
from stagewise.provenance.sources import NOTEBOOK, Sources
from stagewise.provenance.watching import is_within

ReadArchive = Callable[[str | None], Mapping[str, bytes]]
"""Maps an archive's name to its sources by path; empty if the archive is gone."""


def edits_of_code(code: Code, sources: Sources, read_archive: ReadArchive) -> list[str]:
    """Describe each definition that differs in `sources`, or each file if the old source is gone."""
    find = finder_for(code, sources, read_archive)
    now = {name: find(name) for name in code.modules}
    changed = [
        file.path
        for name, file in code.modules.items()
        if (module := now[name]) is None or text_digest(module.source) != file.sha256
    ]
    texts = read_archive(code.archive) if changed and code.roots else {}
    if not texts:
        return [f"{path} changed" for path in changed]
    old = {name: Module(name, file.path, texts[file.path]) for name, file in code.modules.items()}
    return code_changes(Reach(old.get, code.roots, old), Reach(find, code.roots, old))


def finder_for(code: Code, sources: Sources, read_archive: ReadArchive) -> Find:
    """Return a finder for the current modules. Outside a notebook, its definitions are assumed unchanged."""
    by_path = {name: file.path for name, file in code.modules.items() if file.by_path}
    find = sources.finder(by_path, {name: file.path for name, file in code.modules.items()})
    if "__main__" not in code.modules or NOTEBOOK in sources.texts:
        return find
    notebook = Module("__main__", NOTEBOOK, read_archive(code.archive).get(NOTEBOOK, b""))
    return lambda name: notebook if name == "__main__" else find(name)


class CurrentData:
    """Computes and caches the current digests of data."""

    def __init__(self, files: DataFiles) -> None:
        self.files = files
        self.known: dict[tuple[object, ...], tuple[str, dict[str, str]]] = {}

    def version_of(self, inputs: Inputs, untracked: Collection[str] = ()) -> Inputs:
        """Return `inputs` with current digests. Data that cannot be checked here keeps its recorded digest."""
        data, files = dict(inputs.data), dict(inputs.files)
        for name, recorded in inputs.data.items():
            if self.files.own.holds(name) or is_within(path_of(name), untracked) or _is_unreachable(name):
                continue
            versions = self._versions(name, inputs)
            current = next(versions)
            if current[0] != recorded:
                current = next((one for one in versions if one[0] == recorded), current)
            data[name], files[name] = current
        files = {name: listed for name, listed in files.items() if listed}
        return Inputs(code=inputs.code, data=data, files=files, untracked=inputs.untracked, written=inputs.written)

    def _versions(self, name: str, inputs: Inputs) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the data's digests. What one machine's code has downloaded, another's may have been given."""
        own = self.files.own
        views: dict[object, OwnFiles] = {"as here": own}
        if inputs.written:
            views[tuple(inputs.written.items())] = OwnFiles(inputs.written, others=own)
        if any(is_within(path, [path_of(name)]) for path in own.left):
            views["as given"] = OwnFiles({})
        for view, own_files in views.items():
            if (key := (name, tuple(inputs.untracked), view)) not in self.known:
                contents = DataFiles(own_files, self.files.results).contents(name, inputs.untracked)
                self.known[key] = digest_of(contents), by_file(name, contents)
            yield self.known[key]


def _is_unreachable(name: str) -> bool:
    """Whether data outside the project is absent here. It may be on compute nodes only, or have been purged."""
    path = path_of(name)
    if name.startswith(PATTERN):
        path = os.path.dirname(path.partition("*")[0])
    return os.path.isabs(path) and not os.path.exists(path)


def edits_of_data(before: Inputs, now: Inputs) -> list[str]:
    """Describe each data name whose digest has changed, or each changed file if the folder is small."""
    phrases = []
    for name, digest in before.data.items():
        if now.data.get(name, digest) == digest:
            continue
        old, new = before.files.get(name), now.files.get(name)
        if old and new and old != new and digest != MIXED:
            files = [path for path in {**old, **new} if old.get(path) != new.get(path)]
            phrases += [f"{path} {_verb(old.get(path, MISSING), new.get(path, MISSING))}" for path in files]
        else:
            phrases.append(f"{_subject(name)} {_verb(digest, now.data[name])}")
    return phrases


def _subject(name: str) -> str:
    if name.startswith(LISTING):
        return f"the list of files in {path_of(name)}"
    return f"{path_of(name)}/" if os.path.isdir(name) else path_of(name)


def _verb(before: str, now: str) -> str:
    return {MIXED: MIXED, MISSING: "is new"}.get(before, "is missing" if now == MISSING else "changed")


def edits_between(first: Inputs, second: Inputs, read_archive: ReadArchive) -> list[str]:
    """Describe the differences between two records, in the files that both list."""
    if texts := read_archive(second.code.archive):
        of_code = edits_of_code(first.code, Sources(texts), read_archive)
    else:
        digests = {file.path: file.sha256 for file in second.code.modules.values()}
        files = first.code.modules.values()
        of_code = [f"{file.path} changed" for file in files if digests.get(file.path, file.sha256) != file.sha256]
    of_division = first.division.edits_to(second.division) if first.division and second.division else []
    return [*of_code, *edits_of_data(first, second), *of_division]
