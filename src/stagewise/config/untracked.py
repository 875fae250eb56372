"""The keys in `untracked`: arguments of the user's objects that do not affect results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET, Node, dotted
from stagewise.errors import did_you_mean
from stagewise.nested import children

_IMPLICIT = ("loader.workers", "loader.micro_batch_size", "checkpoint.", "loggers.", "resources.")  # never tracked


def listed_keys(tree: Node) -> dict[str, Node]:
    """Return the entries of `untracked` with their nodes, except keys that are never fingerprinted anyway."""
    section = tree.child("untracked")
    if section is None:
        return {}
    nodes = section.value if isinstance(section.value, list) else [section]
    return {node.value: node for node in nodes if isinstance(node.value, str) and not node.value.startswith(_IMPLICIT)}


def checked_keys(tree: Node, callback_names: Sequence[str]) -> list[str]:
    """Validate the listed keys and return them as paths into `Settings`, with callback names replaced by indices."""
    keys = []
    for key, node in listed_keys(tree).items():
        parts = key.split(".")
        path_nodes = _nodes_along(tree, parts)
        if len(path_nodes) > len(parts) and not _is_argument(parts, path_nodes):
            raise node.error(
                f'is "{key}", which is not an argument of an object. List keys such as data.num_workers; '
                "for a value in `vars`, list those that refer to it."
            )
        if parts[0] == "callbacks" and parts[1:] and parts[1] in callback_names:
            parts[1] = str(callback_names.index(parts[1]))
        elif parts[0] == "callbacks" and tree.nearest("callbacks").child(TARGET):  # a single callback, not in a list
            parts.insert(1, "0")
        keys.append(dotted(parts))
    return keys


def refuse_unset_keys(trees: Sequence[Node]) -> None:
    """Raise for an `untracked` key that no stage sets, as it is probably a typo."""
    listed = {key: node for tree in trees for key, node in listed_keys(tree).items()}
    for key, node in listed.items():
        parts = key.split(".")
        longest = max((_nodes_along(tree, parts) for tree in trees), key=len)
        if len(longest) <= len(parts):
            known = [dotted([*parts[: len(longest) - 1], name]) for name, _ in longest[-1].children()]
            raise node.error(f'is "{key}", which no stage sets.{did_you_mean(key, known, 0.8) or " Remove it."}')


def _nodes_along(tree: Node, parts: list[str]) -> list[Node]:
    """Return the nodes from the root to the key's value, as far as they exist."""
    path_nodes = [tree]
    for part in parts:
        child = next((child for name, child in path_nodes[-1].children() if str(name) == part), None)
        if child is None:
            break
        path_nodes.append(child)
    return path_nodes


def _is_argument(parts: list[str], path_nodes: list[Node]) -> bool:
    overrides_data = (parts[:2] == ["data", "splits"] or parts[:3:2] == ["evaluations", "data"]) and len(parts) > 3
    is_within_object = overrides_data or any(node.child(TARGET) for node in path_nodes[1:-1])
    return is_within_object and isinstance(path_nodes[-2].value, dict) and parts[-1] != TARGET and parts[0] != "vars"


def _holder(plain: Mapping[str, Any], key: str) -> tuple[dict[Any, Any], Any]:
    """Return the mapping that contains the dotted key (a new, empty one if none does) and the key within it."""
    *outer, last = key.split(".")
    found: Any = plain
    for part in outer:
        items = children(found) if isinstance(found, dict | list) else ()
        found = next((item for name, item in items if str(name) == part), None)
    if not isinstance(found, dict):
        return {}, last
    return found, next((name for name in found if str(name) == last), last)


def values_at(plain: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """By dotted key, the values of those keys that are set."""
    holders = {key: _holder(plain, key) for key in keys}
    return {key: holder[name] for key, (holder, name) in holders.items() if name in holder}


def with_untracked_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Set the untracked keys to `values`, and remove those that `values` lacks."""
    if not settings.untracked:
        return settings
    plain = settings.model_dump(by_alias=True)
    for key in settings.untracked:
        holder, name = _holder(plain, key)
        holder.pop(name, None)
        if key in values:
            holder[name] = values[key]
    return Settings.model_validate(plain)
