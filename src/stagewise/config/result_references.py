"""How one part of a config names a stage, a step of a stage or a task.

The folder behind `${result:NAME}` is known only once NAME has its fingerprint. The reference therefore resolves to a
marker, which the planner replaces.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from stagewise.config.names import safe_name
from stagewise.config.tree import Node
from stagewise.errors import did_you_mean, some_of
from stagewise.nested import tree_leaves, tree_map

# Unicode private-use characters, which do not occur in configs.
_OPEN = "\U000f0010"
_CLOSE = "\U000f0011"
OUT_MARKER = "\U000f0012"
"""What `${out}` resolves to in a task's command."""

_MARKER = re.compile(rf"{_OPEN}(?P<name>[^@{_CLOSE}]+)(?:@(?P<step>\d+))?{_CLOSE}")
_PARENT = "parent"
_FILE = re.compile(r"(?:/([\w.-]+))?")
_WITH_STEP = re.compile(r"(?P<name>.+?) *@ *(?P<step>[0-9](?:_?[0-9]){0,17})")


@dataclass(frozen=True)
class Reference:
    """A stage or a task by its safe name, or a stage's state at a step of the run."""

    name: str
    step: int | None = None

    def __str__(self) -> str:
        return self.name if self.step is None else f"{self.name}@{self.step}"

    @property
    def marker(self) -> str:
        return f"{_OPEN}{self}{_CLOSE}"


@dataclass(frozen=True)
class ResultUse:
    """One `${result:...}`, and the file name that follows it."""

    reference: Reference
    file: str  # empty if it names none


@dataclass(frozen=True)
class ResultNames:
    """Maps the names of a config's stages and tasks, as written, to their safe forms."""

    stages: dict[str, str]
    tasks: dict[str, str]
    aliases: dict[str, Reference] = field(default_factory=dict)  # by safe name; they take precedence
    collected: dict[str, str] = field(default_factory=dict)  # the result behind each `${results:...}` found so far

    def within_stage(self, aliases: dict[str, Reference], parent: Reference | None) -> Self:
        """Return the names as one stage sees them."""
        aliases = {**self.aliases, **aliases}
        if parent and _PARENT not in (*aliases, *self.stages.values(), *self.tasks.values()):
            aliases[_PARENT] = parent
        return replace(self, aliases=aliases)

    def find(self, text: str, node: Node) -> Reference:
        """Return the stage, step or task that `text` names. An exact name takes precedence over `name@step`."""
        written = {**self.stages, **self.tasks}
        if text in written:
            return self.aliases.get(written[text], Reference(written[text]))
        with_step = _WITH_STEP.fullmatch(text)
        if with_step is None and "@" in text:
            raise node.error(f'names "{text}". After @ comes a whole number of steps, as in base@4000.')
        wanted = with_step["name"] if with_step else text
        found = self.aliases.get(safe_name(wanted), Reference(safe_name(wanted)))
        name = found.name
        if name == _PARENT and name not in written.values():
            raise node.error("names the parent, but only a stage that continues another has one. Name a stage.")
        if name not in written.values():
            hint = did_you_mean(wanted, written) or f" There are: {some_of(written)}."
            raise node.error(f'names "{wanted}", which is not a stage or task.{hint}')
        if with_step and name in self.tasks.values():
            raise node.error(f'names "{text}", but a task has no steps. Write {wanted}.')
        return Reference(name, int(with_step["step"])) if with_step else found

    def find_in_all_variants(self, text: str, node: Node) -> Reference:
        """Return the task that collects the named result of every variant."""
        found = self.find(text, node)
        if found.step is not None:
            raise node.error(f'collects "{text}", but can collect only whole stages and tasks. Write {found.name}.')
        name = f"variants_of_{found.name}"
        if name in (*self.stages.values(), *self.tasks.values()):
            raise node.error(f'needs the name "{name}" for its folder, which a stage or task has. Rename that.')
        self.collected[name] = found.name
        return Reference(name)

    def find_stage(self, text: str, node: Node) -> Reference:
        reference = self.find(text, node)
        if reference.name in self.tasks.values():
            raise node.error(
                f'names the task "{text}", but needs a stage. For weights that a task has written, use '
                f'init: {{from: "${{result:{text}}}/<file>"}}.'
            )
        return reference


def _reference(marker: re.Match[str]) -> Reference:
    return Reference(marker["name"], int(marker["step"]) if marker["step"] else None)


def uses_in(value: Any) -> Iterator[ResultUse]:
    """The results that a plain value refers to, at any depth."""
    for text in tree_leaves(value):
        if not isinstance(text, str):
            continue
        for marker in _MARKER.finditer(text):
            file = _FILE.match(text, marker.end())
            yield ResultUse(_reference(marker), (file and file[1]) or "")


def where_used(tree: Node, reference: Reference) -> Node:
    """Return the first node that refers to the result, preferring nodes outside `vars`."""
    nodes = [
        (path, node) for path, node in tree.walk() if isinstance(node.value, str) and reference.marker in node.value
    ]
    return min(nodes, key=lambda entry: entry[0][0] == "vars")[1]


def with_folders(value: Any, folder_of: Callable[[Reference], str | None]) -> Any:
    """Replace each marker with its folder, or with the original `${result:...}` if it has none."""

    def folder(marker: re.Match[str]) -> str:
        reference = _reference(marker)
        return folder_of(reference) or f"${{result:{reference}}}"

    return tree_map(lambda text: _MARKER.sub(folder, text) if isinstance(text, str) else text, value)
