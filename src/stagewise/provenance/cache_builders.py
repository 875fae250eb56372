"""A file that the user's code wrote may stand in for the code that computed it: the file's builder.

A later job that reads such a cache depends on that code, and must not use the cache once the code has been edited.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from stagewise.provenance.caches import StaleCaches, has_contents, modified_at
from stagewise.provenance.edits import edits_of_code, finder_for
from stagewise.provenance.journals import Journal
from stagewise.provenance.made_from import Code
from stagewise.provenance.reachability import Reach
from stagewise.provenance.scopes import Scope
from stagewise.provenance.sources import Sources, script_name
from stagewise.provenance.watching import MOST_ORDERED


class Built(NamedTuple):
    """How a file came about. The times are in nanoseconds."""

    builder: Code
    opened: int  # when the builder began to write it
    modified: int  # its mtime afterwards; a later one means that the user has touched it


class BuiltFiles(Protocol):
    """What the store knows about the builders of files. Other jobs may be adding to it."""

    def current(self) -> Mapping[str, Built]: ...

    def update(self, files: Mapping[str, Built | None]) -> None: ...

    def read_archive(self, name: str | None) -> Mapping[str, bytes]: ...


def built_by_job(
    journal: Journal, paths: Collection[str], sources: Sources, describe: Callable[[Reach], Code]
) -> dict[str, Built | None]:
    """Return the builders of files that the job wrote. A download has none, nor has a file that it read first."""
    found: dict[str, Built | None] = dict.fromkeys(paths)
    if len(journal.writes) >= MOST_ORDERED:
        return found
    builders: dict[tuple[str, ...], Code] = {}
    for path in found.keys() - journal.rewritten:
        opened, stack = journal.stacks[path]
        if stack and has_contents(path):
            if stack not in builders:
                builders[stack] = describe(_reach_of(stack, journal, sources))
            found[path] = Built(builders[stack], opened, modified_at(path))
    return found


def _reach_of(stack: tuple[str, ...], journal: Journal, sources: Sources) -> Reach:
    """What the definitions on the stack reach, with the config's objects that they were running for.

    Those objects bring code that the stack does not name: a subclass, a decorated function, or an argument.
    """
    by_path = journal.modules_by_path(sources)

    def reach(roots: Iterable[str]) -> Reach:
        return Scope().reach(sources, by_path, roots)

    outermost, roots = stack[-1], list(stack)
    if journal.scripts and any(root.startswith("__main__") for root in stack):
        roots += [f"{script_name(path)}:main" for path in sorted(journal.scripts)]
    objects = [targets for targets in journal.objects if targets[0] == outermost]
    if not objects and ":" not in outermost and (own := reach([outermost]).digests().keys()):
        objects = [targets for targets in journal.objects if own <= reach(targets[:1]).digests().keys()]
    return reach([*roots, *(target for targets in objects for target in targets)])


class CacheBuilders:
    """Checks the builders of the caches that one job reads."""

    def __init__(self, sources: Sources, describe: Callable[[Reach], Code], built: BuiltFiles) -> None:
        self.sources = sources
        self.describe = describe
        self.built = built
        self.stale: StaleCaches = []
        self._checked: set[str] = set()

    def roots_beyond(self, reach: Reach, paths: Collection[str]) -> set[str]:
        """Return the roots of the files' builders that `reach` lacks. One that was edited makes its files `stale`."""
        new = set(paths) - self._checked
        known = self.built.current() if new else {}
        by_builder: dict[str, dict[str, Built]] = {}
        for path in sorted(new & known.keys()):
            by_builder.setdefault(known[path].builder.model_dump_json(), {})[path] = known[path]
        roots: set[str] = set()
        for files in by_builder.values():
            builder = next(iter(files.values())).builder
            now = Reach(finder_for(builder, self.sources, self.built.read_archive), builder.roots, builder.modules)
            if any(modified_at(path) <= one.modified for path, one in files.items()):
                self._find_stale(builder, known)
            # From a `touch` on, a cache counts as built by the current code.
            touched = {path: time for path, one in files.items() if (time := modified_at(path)) > one.modified}
            self.built.update({path: Built(self.describe(now), files[path].opened, touched[path]) for path in touched})
            if not now.digests().keys() <= reach.digests().keys():
                roots.update(builder.roots)
        self._checked |= new
        return roots

    def _find_stale(self, builder: Code, known: Mapping[str, Built]) -> None:
        if not (edits := edits_of_code(builder, self.sources, self.built.read_archive)):
            return
        files = {path: one for path, one in known.items() if one.builder == builder}
        stale = {path: one for path, one in sorted(files.items()) if 0 < modified_at(path) <= one.modified}
        self.built.update(stale)  # a killed job has left no mtimes, without which a `touch` would not show
        self.stale += itertools.product(stale, edits)
