"""Compares what a result was made from with the code and the data of today."""

import os
from collections.abc import Callable, Collection, Mapping

from stagewise.file_digests import text_digest
from stagewise.provenance.data_files import LISTING, MISSING, MIXED, PATTERN, DataFiles, path_of
from stagewise.provenance.made_from import Code, Inputs
from stagewise.provenance.reachability import Find, Module, Reach, code_changes
from stagewise.provenance.sources import NOTEBOOK, Sources
from stagewise.provenance.watching import is_within

ReadArchive = Callable[[str | None], Mapping[str, bytes]]
"""From an archive's name to its texts by path; empty if it is gone."""


def edits_of_code(code: Code, sources: Sources, read_archive: ReadArchive) -> list[str]:
    """A phrase for each definition that differs in `sources`. Without the old source, for each file."""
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
    """Finds today's version of each module. What a notebook has defined cannot be seen from outside it, and stands."""
    by_path = {name: file.path for name, file in code.modules.items() if file.by_path}
    find = sources.finder(by_path, {name: file.path for name, file in code.modules.items()})
    if "__main__" not in code.modules or NOTEBOOK in sources.texts:
        return find
    notebook = Module("__main__", NOTEBOOK, read_archive(code.archive).get(NOTEBOOK, b""))
    return lambda name: notebook if name == "__main__" else find(name)


class DataToday:
    """Today's digests. Each is computed once."""

    def __init__(self, files: DataFiles) -> None:
        self.files = files
        self.known: dict[tuple[str, tuple[str, ...]], str] = {}

    def digests(self, inputs: Inputs, untracked: Collection[str] = ()) -> dict[str, str]:
        """Today's for the same names. What cannot be judged here keeps the recorded one."""
        found = dict(inputs.data)
        for name in inputs.data:
            path, key = path_of(name), (name, tuple(inputs.untracked))
            if not (self.files.own.holds(name) or is_within(path, untracked) or _is_out_of_sight(name)):
                if key not in self.known:
                    self.known[key] = self.files.digest(name, inputs.untracked)
                found[name] = self.known[key]
        return found


def _is_out_of_sight(name: str) -> bool:
    """Data outside the project may lie on a disk that only the compute nodes have, or may have been purged."""
    path = path_of(name)
    if name.startswith(PATTERN):
        path = os.path.dirname(path.partition("*")[0])
    return os.path.isabs(path) and not os.path.exists(path)


def edits_of_data(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A phrase for each name that both have, with other digests."""
    phrases = []
    for name, digest in before.items():
        if now.get(name, digest) != digest:
            subject = f"the list of files in {path_of(name)}" if name.startswith(LISTING) else path_of(name)
            verb = {MIXED: MIXED, MISSING: "is new"}.get(digest, "is missing" if now[name] == MISSING else "changed")
            phrases.append(f"{subject} {verb}")
    return phrases


def edits_between(first: Inputs, second: Inputs, read_archive: ReadArchive) -> list[str]:
    """How two records differ, as far as both tell."""
    if texts := read_archive(second.code.archive):
        of_code = edits_of_code(first.code, Sources(texts), read_archive)
    else:
        digests = {file.path: file.sha256 for file in second.code.modules.values()}
        files = first.code.modules.values()
        of_code = [f"{file.path} changed" for file in files if digests.get(file.path, file.sha256) != file.sha256]
    return [*of_code, *edits_of_data(first.data, second.data)]
