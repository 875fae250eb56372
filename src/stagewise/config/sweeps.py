"""Expands `sweep` into a config for each combination of values."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise import secret_values
from stagewise.config.names import safe_name
from stagewise.config.tree import BASE, TARGET, Node, is_composed, merge
from stagewise.errors import did_you_mean

MAX_STAGES = 20_000
_MAX_LABEL = 24
_MAX_NAME_BYTES = 160

_YAML_WORDS = {"True": "true", "False": "false", "None": "null"}

Values = dict[str, str]
"""A variant's value for each swept key, both spelled as in the variant's name."""


def variant_name(values: Values) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


class Sweep:
    """A config's `sweep` section. Without one, it has a single variant."""

    def __init__(self, root: Node) -> None:
        self.root = root
        section = root.child("sweep") or root.with_value(None)
        if not isinstance(section.value, dict | None):
            raise section.error("is not a mapping. It looks like sweep: {seed: [0, 1, 2]}.")
        self.axes: dict[str, Node] = {str(key): node for key, node in section.children() if node.value is not None}
        for node in self.axes.values():
            if not isinstance(node.value, list) or not node.value:
                raise node.error("needs a list of values.")
        count = math.prod(len(node.value) for node in self.axes.values())
        if count * len(root.value["stages"].value) > MAX_STAGES:
            raise section.error(f"has {count:,} variants, which is beyond the limit of {MAX_STAGES:,} stages in all.")
        self.short = _short_keys(list(self.axes))
        self.labels = {key: _labels(node) for key, node in self.axes.items()}
        longest = {self.short[key]: max(labels, key=len) for key, labels in self.labels.items()}
        if len(variant_name(longest).encode()) > _MAX_NAME_BYTES:
            raise section.error(
                f"gives its variants names beyond the limit of {_MAX_NAME_BYTES} bytes. Sweep fewer keys."
            )

    @property
    def ensemble(self) -> Node | None:
        """The `ensemble` section, with its keys spelled as in variant names."""
        node = self.root.child("ensemble")
        if node is None or node.value is None:
            return None
        keys = node.plain() if isinstance(node.value, list) else [node.plain()]
        for key in keys or [""]:
            if not isinstance(key, str) or key not in self.axes:
                hint = did_you_mean(key, self.axes) or " It lists the swept keys to join over, as in ensemble: [seed]."
                raise node.error(f'names "{key}", which is not a key of sweep.{hint}')
        return node.with_value([self.short[key] for key in keys])

    def variants(self, *, few: bool) -> Iterator[tuple[Values, Node]]:
        """Yield each variant's values and config. With `few`, vary only one key at a time."""
        for indices in itertools.product(*(range(len(node.value)) for node in self.axes.values())):
            if few and sum(index > 0 for index in indices) > 1:
                continue
            choice = dict(zip(self.axes, indices, strict=True))
            tree = self.root
            for key in sorted(choice):  # sections before the keys within them, whatever order they were written in
                tree = set_at_key(tree, key, self.axes[key].value[choice[key]])
            yield {self.short[key]: self.labels[key][index] for key, index in choice.items()}, tree

    def refuse_ineffective_keys(self, variants: Sequence[tuple[Values, Any]]) -> None:
        """Raise if a swept key has no effect. `variants` holds each variant's values and resulting settings."""
        for key, node in self.axes.items():
            if len(node.value) > 1 and not _has_effect(self.short[key], variants):
                raise node.error(
                    "has no effect, as a stage overrides it. Write stages.<name>.<key> instead. "
                    "If `untracked` lists it, remove it there."
                )


def _has_effect(key: str, variants: Sequence[tuple[Values, Any]]) -> bool:
    """Whether two variants that differ only in this key have different settings."""
    by_other_values: dict[str, Any] = {}
    for values, settings in variants:
        other_values = variant_name({name: value for name, value in values.items() if name != key})
        if by_other_values.setdefault(other_values, settings) != settings:
            return True
    return False


def set_at_key(root: Node, key: str, value: Node) -> Node:
    """Merge a value in at a dotted key. In a list, a part is a stage's name or a position."""

    def put(node: Node | None, parts: list[str]) -> Node:
        if not parts:
            return merge(node, value, within_stage) if node else value
        part, rest = parts[0], parts[1:]
        if node and is_composed(node):
            return value.with_value({BASE: node, part: put(None, rest)})
        if node is None or not isinstance(node.value, dict | list):
            inherited = {TARGET: node} if node and isinstance(node.value, str) else {}
            return value.with_value({**inherited, part: put(None, rest)})
        if isinstance(node.value, dict):
            return node.with_value({**node.value, part: put(node.child(part), rest)})
        names = [safe_name(str(item.nearest("name").value)) if item.child("name") else None for item in node.value]
        position = _position(part, names)
        if position is None or (node.key == "stages" and not rest):
            hint = did_you_mean(part, filter(None, names))
            raise value.error(f'names "{part}", which is not an entry of {node.key} with a key after it.{hint}')
        return node.with_value([put(item, rest) if at == position else item for at, item in enumerate(node.value)])

    first = key.partition(".")[0]
    if first in ("name", "sweep", "ensemble", "debug") or key == "stages":
        raise value.error(f"cannot set {first}.")
    path = key.split(".")
    within_stage = tuple(path[2:] if first == "stages" else path)
    return put(root, path)


def _position(part: str, names: list[str | None]) -> int | None:
    """Return the list index that a key component refers to, by name or by number."""
    if safe_name(part) in names:
        return names.index(safe_name(part))
    if part.isdecimal() and int(part) < len(names):
        return int(part)
    return None


def _short_keys(keys: list[str]) -> dict[str, str]:
    """Shorten each dotted key to its shortest unique suffix."""

    def tail(key: str, parts: int) -> str:
        return re.sub(r"[^\w.-]+", "_", ".".join(key.split(".")[-parts:])).lstrip("._") or "key"

    short = {}
    for number, key in enumerate(keys):
        short[key] = f"{tail(key, 1)}{number}"  # the fallback if no suffix is unique
        for parts in range(1, key.count(".") + 2):
            if [tail(other, parts) for other in keys].count(tail(key, parts)) == 1:
                short[key] = tail(key, parts)
                break
    return short


def _labels(axis: Node) -> list[str]:
    """Return a label for each value, for use in folder names. If labels collide, use positions instead."""
    values = axis.plain()
    if len({repr(value) for value in values}) < len(values):
        raise axis.error("lists a value twice.")
    labels = [_label(value, number) for number, value in enumerate(values)]
    if len({label.casefold() for label in labels}) < len(labels):
        return [str(number) for number in range(len(labels))]
    return labels


def _label(value: Any, position: int) -> str:
    if isinstance(value, dict) and value.get(TARGET):
        text = str(value[TARGET]).rpartition(".")[2]
    elif isinstance(value, dict | list):
        text = str(position)
    else:
        text = secret_values.public_urls(str(value))
    if reference := re.fullmatch(r"\$\{(?:.*\.)?(.+)\}", text):  # ${vars.small} is labelled "small"
        text = reference[1]
    text = _YAML_WORDS.get(text, text)
    return re.sub(r"[^\w.+-]+", "_", text)[-_MAX_LABEL:]
