"""Gives each task its settings."""

from dataclasses import dataclass

from stagewise.config.composing.compositions import Composition
from stagewise.config.interpolation import Resolver
from stagewise.config.result_references import OUT_MARKER, Reference, ResultNames, ResultUse, uses_in, where_used
from stagewise.config.schema.consistency import refuse_tracked_results
from stagewise.config.schema.schema_errors import keys_of, refuse_unknown_keys, validate
from stagewise.config.schema.settings import TaskSettings
from stagewise.config.tree import Node

MAX_TASKS = 200


@dataclass(frozen=True)
class TaskConfig:
    """One task, with its references resolved."""

    name: str
    settings: TaskSettings
    tree: Node
    command: list[str]  # `shell` split at its references: literal text and resolved values alternate
    uses: list[ResultUse]

    @property
    def references(self) -> dict[Reference, Node]:
        """The results that it needs, and where each is named."""
        return {use.reference: where_used(self.tree, use.reference) for use in self.uses}


def task_entries(owner: Node) -> dict[str, Node]:
    """The entries of the top level's or a stage's `tasks`, by their names as written. One that is null is left out."""
    section = owner.child("tasks")
    if section is None or section.value is None:
        return {}
    if not isinstance(section.value, dict):
        raise section.error("is not a mapping. It looks like tasks: {tokens: {run: prepare.tokenize}}.")
    if len(section.value) > MAX_TASKS:
        raise section.error(f"has more than the limit of {MAX_TASKS} tasks.")
    return {str(name): entry for name, entry in section.children() if entry.value is not None}


def task_config(scope: Node, written_name: str, name: str, names: ResultNames, composed: Composition) -> TaskConfig:
    """Read one task. `scope` holds its `tasks` section, and all that its references can name."""
    key, entry = next((key, entry) for key, entry in scope.value["tasks"].children() if str(key) == written_name)
    if not isinstance(entry.value, dict):
        raise entry.error("is not a mapping. A task looks like {run: prepare.tokenize} or {shell: sort a > ${out}/b}.")
    refuse_unknown_keys(entry, keys_of(TaskSettings))
    debug = scope.child("debug")
    values = {**scope.value, "debug": scope.with_value(bool(debug and debug.value))}
    shell = entry.child("shell")
    has_command = shell is not None and isinstance(shell.value, str)
    if has_command:
        values["out"] = scope.with_value(OUT_MARKER)
    resolver = Resolver(scope.with_value(values), names, composed)
    tree = resolver.resolve(entry, ("tasks", key))
    settings = validate(TaskSettings, tree)
    refuse_tracked_results(settings.track, tree)
    command = resolver.pieces(shell, ("tasks", key, "shell")) if shell and has_command else []
    uses = list(dict.fromkeys(uses_in([settings.run, command])))
    return TaskConfig(name, settings, tree, command, uses)
