"""`sweep`: one config to a config for each combination of values."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise.config.names import safe_name
from stagewise.config.tree import TARGET, Node, merge
from stagewise.errors import did_you_mean

MAX_STAGES = 20_000
_MAX_LABEL = 24
_MAX_NAME_BYTES = 160

Values = dict[str, str]


def variant_name(values: Values) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


class Sweep:
    def __init__(self, root: Node) -> None:
        self.root = root
        section = root.child("sweep") or root.holding(None)
        if not isinstance(section.value, dict | None):
            raise section.error("is no mapping. It looks like sweep: {seed: [0, 1, 2]}.")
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
        node = self.root.child("ensemble")
        if node is None or node.value is None:
            return None
        keys = node.plain() if isinstance(node.value, list) else [node.plain()]
        for key in keys or [""]:
            if not isinstance(key, str) or key not in self.axes:
                hint = did_you_mean(key, self.axes) or " It lists the swept keys to join over, as in ensemble: [seed]."
                raise node.error(f'names "{key}", which is no key of sweep.{hint}')
        return node.holding([self.short[key] for key in keys])

    def variants(self, *, few: bool) -> Iterator[tuple[Values, Node]]:
        """`few` takes just enough of them to use each value once."""
        for choice in itertools.product(*(range(len(node.value)) for node in self.axes.values())):
            if few and sum(map(bool, choice)) > 1:
                continue
            tree = self.root
            # Sections before the keys within them, whatever order they were written in.
            for (key, node), index in sorted(zip(self.axes.items(), choice, strict=True), key=lambda pair: pair[0][0]):
                tree = with_value(tree, key, node.value[index])
            values = {self.short[key]: self.labels[key][index] for key, index in zip(self.axes, choice, strict=True)}
            yield values, tree

    def refuse_idle_keys(self, variants: Sequence[tuple[Values, Any]]) -> None:
        """Each of `variants` is its values and the settings that came of them."""
        for key, node in self.axes.items():
            others: dict[str, Any] = {}
            for values, settings in variants:
                rest = variant_name({name: value for name, value in values.items() if name != self.short[key]})
                if others.setdefault(rest, settings) != settings:
                    break
            else:
                if len(node.value) > 1:
                    raise node.error("has no effect, as a stage overrides it. Write stages.<name>.<key> instead.")


def with_value(root: Node, key: str, value: Node) -> Node:
    """Merge a value in at a dotted key. In a list, a part is a stage's name or a position."""

    def put(node: Node | None, parts: list[str]) -> Node:
        if not parts:
            return merge(node, value, within_stage) if node else value
        part, rest = parts[0], parts[1:]
        if node is None or not isinstance(node.value, dict | list):
            inherited = {TARGET: node} if node and isinstance(node.value, str) else {}
            return value.holding({**inherited, part: put(None, rest)})
        if isinstance(node.value, dict):
            return node.holding({**node.value, part: put(node.child(part), rest)})
        names = [safe_name(str(item.nearest("name").value)) if item.child("name") else None for item in node.value]
        position = names.index(safe_name(part)) if safe_name(part) in names else int(part) if part.isdecimal() else -1
        if not 0 <= position < len(names) or (node.key == "stages" and not rest):
            hint = did_you_mean(part, filter(None, names))
            raise value.error(f'names "{part}", which is no entry of {node.key} with a key after it.{hint}')
        return node.holding([put(item, rest) if at == position else item for at, item in enumerate(node.value)])

    first = key.partition(".")[0]
    if first in ("name", "sweep", "ensemble", "debug") or key == "stages":
        raise value.error(f"cannot set {first}.")
    within_stage = tuple(key.split(".")[2 if first == "stages" else 0 :])
    return put(root, key.split("."))


def _short_keys(keys: list[str]) -> dict[str, str]:
    """As many of each key's last parts as tell it from the others."""

    def tail(key: str, parts: int) -> str:
        return re.sub(r"[^\w.-]+", "_", ".".join(key.split(".")[-parts:])).lstrip("._") or "key"

    short = {}
    for number, key in enumerate(keys):
        tails = (
            tail(key, n) for n in range(1, key.count(".") + 2) if sum(tail(k, n) == tail(key, n) for k in keys) == 1
        )
        short[key] = next(tails, f"{tail(key, 1)}{number}")
    return short


def _labels(axis: Node) -> list[str]:
    """The values as parts of a folder's name; their positions where that would not tell them apart."""
    values = axis.plain()
    if len({repr(value) for value in values}) < len(values):
        raise axis.error("lists a value twice.")
    labels = []
    for number, value in enumerate(values):
        named = value.get(TARGET) if isinstance(value, dict) else None
        text = str(named).rpartition(".")[2] if named else str(number) if isinstance(value, dict | list) else str(value)
        if reference := re.fullmatch(r"\$\{(?:.*\.)?(.+)\}", text):
            text = reference[1]
        text = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        labels.append(re.sub(r"[^\w.+-]+", "_", text)[-_MAX_LABEL:])
    return labels if len({label.casefold() for label in labels}) == len(labels) else list(map(str, range(len(labels))))
