"""The keys in `untracked`: arguments of the user's objects whose values decide no result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET, Node, dotted
from stagewise.errors import did_you_mean
from stagewise.nested import children

_NEVER_COUNT = ("loader.workers", "loader.micro_batch_size", "checkpoint.", "loggers.", "resources.")


def listed_keys(tree: Node) -> dict[str, Node]:
    """The entries of a stage's `untracked` that could make a difference, each with its node."""
    section = tree.child("untracked")
    if section is None:
        return {}
    nodes = section.value if isinstance(section.value, list) else [section]
    return {
        node.value: node for node in nodes if isinstance(node.value, str) and not node.value.startswith(_NEVER_COUNT)
    }


def checked_keys(tree: Node, callback_names: Sequence[str]) -> list[str]:
    """The listed keys as they lead through `Settings`, where named callbacks are a list in this order."""
    keys = []
    for key, node in listed_keys(tree).items():
        parts = key.split(".")
        way = _nodes_on_the_way(tree, parts)
        if len(way) > len(parts) and not _is_argument(parts, way):
            raise node.error(
                f'is "{key}", which is no argument of an object. List keys such as data.num_workers; '
                "for a value in `vars`, list those that refer to it."
            )
        if parts[0] == "callbacks" and parts[1:] and parts[1] in callback_names:
            parts[1] = str(callback_names.index(parts[1]))
        elif parts[0] == "callbacks" and tree.nearest("callbacks").child(TARGET):  # one stands for a list of one
            parts.insert(1, "0")
        keys.append(dotted(parts))
    return keys


def refuse_unset_keys(trees: Sequence[Node]) -> None:
    """Each listed key must be set in one of these stages, or it is a typo."""
    listed = {key: node for tree in trees for key, node in listed_keys(tree).items()}
    for key, node in listed.items():
        parts = key.split(".")
        longest = max((_nodes_on_the_way(tree, parts) for tree in trees), key=len)
        if len(longest) <= len(parts):
            known = [dotted([*parts[: len(longest) - 1], name]) for name, _ in longest[-1].children()]
            raise node.error(f'is "{key}", which no stage sets.{did_you_mean(key, known, 0.8) or " Remove it."}')


def _nodes_on_the_way(tree: Node, parts: list[str]) -> list[Node]:
    """From the tree itself to the key's value, or as far as they exist."""
    way = [tree]
    for part in parts:
        child = next((child for name, child in way[-1].children() if str(name) == part), None)
        if child is None:
            break
        way.append(child)
    return way


def _is_argument(parts: list[str], way: list[Node]) -> bool:
    overrides_data = (parts[:2] == ["data", "splits"] or parts[:3:2] == ["evaluations", "data"]) and len(parts) > 3
    is_within_object = overrides_data or any(node.child(TARGET) for node in way[1:-1])
    return is_within_object and isinstance(way[-2].value, dict) and parts[-1] != TARGET and parts[0] != "vars"


def _holder(plain: Mapping[str, Any], key: str) -> tuple[dict[Any, Any], Any]:
    """The mapping that the key's last part belongs in, and that part. The mapping is a new one if there is none."""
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
    """The settings with these values at their untracked keys, and without the others of those keys."""
    if not settings.untracked:
        return settings
    plain = settings.model_dump(by_alias=True)
    for key in settings.untracked:
        holder, name = _holder(plain, key)
        holder.pop(name, None)
        if key in values:
            holder[name] = values[key]
    return Settings.model_validate(plain)
