"""Config values that remember where they were written, and how overrides merge into them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stagewise.errors import ConfigError
from stagewise.nested import children

TARGET = "_target_"
BASE = "<<"
"""The key under which a mapping keeps its base while that is an unresolved part of `${composed}`."""
_COMPOSED = re.compile(r"\$\{ *composed([.\[][^{}]*)? *\}")
# Where an object may be written as its target alone, as in `loss: torch.nn.MSELoss`.
_SHORT_FORMS = re.compile(
    r"model|adapter|data|loss|objective|optimizer|scheduler|loader\.collate|batch_transforms|monitors|loggers|callbacks\.[^.]+"
    r"|metrics\.[^.]+(\.metric)?|losses\.[^.]+\.loss|optimizers\.[^.]+\.(optimizer|scheduler)|blocks\.[^.]+\.steps"
    r"|tasks\.[^.]+\.run|search\.sampler|evaluations\.[^.]+\.(data|metrics\.[^.]+)"
)


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, a list of nodes or a mapping to nodes."""

    value: Any
    location: str  # config/config.yaml:31
    key: str  # stages[1].until_step

    def __str__(self) -> str:
        return f"{self.location}: {self.key or 'the config'}"

    def error(self, predicate: str) -> ConfigError:
        """Return an error whose message is the node's location and key, followed by `predicate`."""
        return ConfigError(f"{self} {predicate}")

    def with_value(self, value: Any) -> Node:
        """Return a node with a new value and the same location."""
        return Node(value, self.location, self.key)

    def child(self, key: Any) -> Node | None:
        if isinstance(self.value, dict):
            return self.value.get(key)
        if isinstance(self.value, list) and isinstance(key, int) and 0 <= key < len(self.value):
            item: Node = self.value[key]
            return item
        return None

    def children(self) -> Iterable[tuple[Any, Node]]:
        """Return the direct children, each with its key or index."""
        return children(self.value) if isinstance(self.value, dict | list) else []

    def nearest(self, *path: Any) -> Node:
        """Return the node at `path`, skipping keys that do not exist."""
        node = self
        for key in path:
            node = node.child(key) or node
        return node

    def walk(self, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Node]]:
        """This node and all within it, each with its path."""
        yield path, self
        for key, child in self.children():
            yield from child.walk((*path, key))

    def plain(self) -> Any:
        """The value as ordinary dicts and lists."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value


def merge(base: Node, override: Node, path: tuple[Any, ...] = ()) -> Node:
    """Merge mappings, unless their targets differ. Any other override replaces. `path` is the nodes' key path."""
    if isinstance(override.value, dict) and is_composed(override):
        return override
    if isinstance(override.value, dict) and is_composed(base):
        return override.with_value({BASE: base, **override.value})
    if isinstance(base.value, str) and _adds_arguments(override, path):
        base = base.with_value({TARGET: base})
    is_ramp = len(path) == 2 and path[0] == "ramps"  # whose points mean something only together
    if is_ramp or not (isinstance(base.value, dict) and isinstance(override.value, dict)):
        return override
    old, new = base.child(TARGET), override.child(TARGET)
    if old and new and old.value != new.value:
        return override
    merged = dict(base.value)
    for key, child in override.value.items():
        merged[key] = merge(merged[key], child, (*path, key)) if key in merged else child
    return override.with_value(merged)


def is_composed(node: Node) -> bool:
    """Whether the node refers to a part of `${composed}`, with or without overrides."""
    if isinstance(node.value, str):
        return bool(_COMPOSED.fullmatch(node.value))
    return isinstance(node.value, dict) and BASE in node.value


def _adds_arguments(override: Node, path: tuple[Any, ...]) -> bool:
    """Whether the override only adds arguments to an object, and does not name a new one."""
    if not (isinstance(override.value, dict) and _SHORT_FORMS.fullmatch(dotted(path))):
        return False
    names_metric = path[0] == "metrics" and len(path) == 2 and override.child("metric")
    return not (names_metric or override.nearest("splits", "training").child(TARGET))


def dotted(path: Iterable[Any]) -> str:
    return ".".join(str(key) for key in path)
