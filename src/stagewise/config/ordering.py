"""Puts stages and tasks into an order in which each comes after all that it depends on."""

from collections.abc import Mapping

from stagewise.config.tree import Node

Dependencies = Mapping[str, Mapping[str, Node]]
"""For each name, the names that it depends on, and where the config says so."""


def in_dependency_order(dependencies: Dependencies) -> list[str]:
    """The names in their given order, as far as their dependencies allow. Raises a ConfigError for a cycle."""
    ordered: dict[str, None] = {}

    def visit(name: str, path: list[str]) -> None:
        if name in ordered:
            return
        for needed, node in dependencies[name].items():
            if needed in (*path, name):
                cycle = [*path, name][[*path, name].index(needed) :]
                raise node.error(_cycle_message(cycle))
            visit(needed, [*path, name])
        ordered[name] = None

    for name in dependencies:
        visit(name, [])
    return list(ordered)


def _cycle_message(cycle: list[str]) -> str:
    chain = ", which needs ".join([*cycle[1:], cycle[0]])
    return (
        f"closes a cycle: {cycle[0]} needs {chain}. Remove one of these references. A stage also needs its parent, "
        "which is the stage above it unless `parent` says otherwise, and inherits what that one and the top level name."
    )
