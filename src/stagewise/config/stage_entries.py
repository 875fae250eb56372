"""Expands `repeat` into rounds, and gives every stage and task a name of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from stagewise.config.interpolation import Resolver
from stagewise.config.names import checked_name, safe_name
from stagewise.config.result_references import Reference, ResultNames
from stagewise.config.task_configs import task_entries
from stagewise.config.tree import Node

MAX_STAGES = 200
MAX_RESULTS = 2000
_OF_FIRST_ROUND = ("parent", "continue")


@dataclass(frozen=True)
class StageEntry:
    """One entry of `stages`, or one round of it."""

    name: str
    node: Node
    short_name: str  # without the round
    round: int | None
    tasks: dict[str, str]  # the full name of each of its own tasks, by its name as written


class _Claims:
    """The names so far. Stages and tasks share the run's folder, so their safe names must be unique."""

    def __init__(self) -> None:
        self.owners: dict[str, str] = {}  # by lower-case safe name

    def claim(self, node: Node, kind: str, *, predicate: str = "") -> str:
        name = checked_name(node, safe_name)
        if name.casefold() in self.owners:
            predicate = predicate or f'is "{node.value}"'
            raise node.error(
                f'{predicate}, which gives the same folder and rule names ("{name}") as '
                f"{self.owners[name.casefold()]}. Rename one of them."
            )
        if len(self.owners) >= MAX_RESULTS:
            raise node.error(f"takes the config past the limit of {MAX_RESULTS:,} stages and tasks.")
        self.owners[name.casefold()] = f"{kind} at {node.location}"
        return name


def stage_entries(root: Node) -> tuple[list[StageEntry], ResultNames]:
    """Return the stages in their written order, and the names that any part of the config can use."""
    claims = _Claims()
    entries: list[StageEntry] = []
    stages, tasks, aliases = {}, {}, {}
    for node in root.value["stages"].value:
        if (name := node.child("name")) is None:
            raise node.error("has no name. Add one, such as name: first.")
        entries += _rounds(root, node, claims.claim(name, "the stage"), claims)
        if len(entries) > MAX_STAGES:
            raise node.nearest("repeat").error(f"takes the config past the limit of {MAX_STAGES} stages.")
    for entry in entries:
        stages[entry.name if entry.round else entry.node.value["name"].value] = entry.name
        tasks.update({name: name for name in entry.tasks.values()})
        if entry.round:  # each round replaces the one before, so these end up naming the last
            aliases[entry.short_name] = Reference(entry.name)
            aliases.update({f"{entry.short_name}_{safe_name(own)}": Reference(one) for own, one in entry.tasks.items()})
    for written, node in task_entries(root).items():
        tasks[written] = claims.claim(node.with_value(written), "the task")
    aliases = {alias: found for alias, found in aliases.items() if alias not in (*stages.values(), *tasks.values())}
    return entries, ResultNames(stages, tasks, aliases)


def whole_number(root: Node, entry: Node, key: str, meaning: str) -> int | None:
    """Return a stage's count, such as `repeat`. It may refer to the top level."""
    node = entry.child(key)
    if node is None or (value := Resolver(root).resolve(node, (key,)).value) is None:
        return None
    if type(value) is not int or value < 1:
        raise node.error(f"should be a whole number from 1: {meaning}.")
    return value


def _rounds(root: Node, node: Node, short_name: str, claims: _Claims) -> Iterator[StageEntry]:
    count = whole_number(root, node, "repeat", "the number of rounds")
    if count is None:
        yield StageEntry(short_name, node, short_name, None, _own_tasks(node, short_name, claims))
        return
    if count > 1 and (until := node.child("until_step")) and until.value is not None:
        raise until.error("would end every round at the same step. Write the steps of one round, as in steps: 100.")
    repeat = node.value["repeat"]
    for number in range(1, min(count, MAX_STAGES + 1) + 1):
        wanted = repeat.with_value(f"{short_name}_{number}")
        name = claims.claim(wanted, f"round {number} of the stage", predicate=f'makes the stage "{wanted.value}"')
        values = {key: child for key, child in node.children() if number == 1 or key not in _OF_FIRST_ROUND}
        yield StageEntry(name, node.with_value(values), short_name, number, _own_tasks(node, name, claims))


def _own_tasks(node: Node, stage: str, claims: _Claims) -> dict[str, str]:
    tasks = {}
    for written, entry in task_entries(node).items():
        wanted = entry.with_value(f"{stage}_{checked_name(entry.with_value(written), safe_name)}")
        tasks[written] = claims.claim(wanted, "the stage's task", predicate=f'makes the task "{wanted.value}"')
    return tasks
