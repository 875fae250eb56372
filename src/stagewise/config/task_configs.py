"""Gives the checked settings of each entry of `tasks`."""

from dataclasses import dataclass

from stagewise.config.composing.compositions import Compositions, compose_sections
from stagewise.config.interpolation import Resolver
from stagewise.config.result_references import OUT_MARKER, Reference, ResultNames, ResultUse, uses_in, where_used
from stagewise.config.schema.consistency import refuse_tracked_results
from stagewise.config.schema.messages import keys_of, refuse_unknown_keys, validate
from stagewise.config.schema.settings import TaskSettings
from stagewise.config.tree import Node

MAX_TASKS = 200


@dataclass(frozen=True)
class TaskConfig:
    """One task, with its references resolved."""

    name: str
    settings: TaskSettings
    tree: Node
    command: list[str]  # `shell` in pieces: the user's own text, then what a reference gives, and so on in turn
    uses: list[ResultUse]

    @property
    def references(self) -> dict[Reference, Node]:
        """The results that it needs, and where each is named."""
        return {use.reference: where_used(self.tree, use.reference) for use in self.uses}


def task_entries(root: Node) -> dict[str, Node]:
    """The entries of `tasks`, by their names as written. One that is null is left out."""
    section = root.child("tasks")
    if section is None or section.value is None:
        return {}
    if not isinstance(section.value, dict):
        raise section.error("is no mapping. It looks like tasks: {tokens: {run: prepare.tokenize}}.")
    if len(section.value) > MAX_TASKS:
        raise section.error(f"has more than the limit of {MAX_TASKS} tasks.")
    return {str(name): entry for name, entry in section.children() if entry.value is not None}


def task_config(root: Node, written_name: str, names: ResultNames, compositions: Compositions) -> TaskConfig:
    """A task's references start at the config's top level."""
    key, entry = next((key, entry) for key, entry in root.value["tasks"].children() if str(key) == written_name)
    if not isinstance(entry.value, dict):
        raise entry.error("is no mapping. A task looks like {run: prepare.tokenize} or {shell: sort a > ${out}/b}.")
    refuse_unknown_keys(entry, keys_of(TaskSettings))
    debug = root.child("debug")
    scope = {**root.value, "debug": root.with_value(bool(debug and debug.value))}
    shell = entry.child("shell")
    has_command = shell is not None and isinstance(shell.value, str)
    if has_command:
        scope["out"] = root.with_value(OUT_MARKER)
    resolver = Resolver(root.with_value(scope), names, compositions.of(compose_sections(root), root))
    tree = resolver.resolve(entry, ("tasks", key))
    settings = validate(TaskSettings, tree)
    refuse_tracked_results(settings.track, tree)
    command = resolver.pieces(shell, ("tasks", key, "shell")) if shell and has_command else []
    uses = list(dict.fromkeys(uses_in([settings.run, command])))
    return TaskConfig(names.tasks[written_name], settings, tree, command, uses)
