"""Expands `sweep` into a config for each combination of values, or for each trial of a search."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stagewise import secret_values
from stagewise.config.interpolation import Resolver
from stagewise.config.names import safe_name
from stagewise.config.schema.schema_errors import keys_of, refuse_unknown_keys, validate
from stagewise.config.search import Draw, Range, Search, Space, size_of
from stagewise.config.tree import BASE, TARGET, Node, is_composed, merge
from stagewise.errors import did_you_mean

MAX_STAGES = 20_000
TRIAL = "trial"
_SEED = re.compile(r"(^|[._])seed$")
_MAX_LABEL = 24
_MAX_NAME_BYTES = 160

_YAML_WORDS = {"True": "true", "False": "false", "None": "null"}

Values = dict[str, str]
"""A variant's value for each swept key, both spelled as in the variant's name."""


def variant_name(values: Values) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


@dataclass(frozen=True)
class Combination:
    """One value for each swept key."""

    values: Values  # those in the variant's name; in a search, the trial's number stands for the drawn ones
    root: Node  # the config with these values
    swept: dict[str, Any]  # by dotted key, as written
    shown: dict[str, int | float | str]  # by short key, a number or else its label
    group: Values  # `values` without seeds and ensembled keys: variants that are judged together


class Sweep:
    """A config's `sweep` and `search` sections. Without them, it has a single variant."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.section = section = root.child("sweep") or root.with_value(None)
        if not isinstance(section.value, dict | None):
            raise section.error("is not a mapping. It looks like sweep: {seed: [0, 1, 2]}.")
        node = root.child("search")
        self.search = None
        if node and node.value is not None:
            refuse_unknown_keys(node, keys_of(Search))
            self.search = validate(Search, Resolver(root).resolve(node, ("search",)))
        self.ranges: dict[str, Range] = {}
        # A range is listed by its two ends.
        self.axes = {str(key): self._axis(str(key), node) for key, node in section.children() if node.value is not None}
        self.short = _short_keys(list(self.axes))
        self.labels = {key: _labels(node) for key, node in self.axes.items()}
        ensembled = self.ensemble.value if self.ensemble else ()
        self.crossed = [key for key in self.axes if _SEED.search(key) or self.short[key] in ensembled]
        if self.search:
            self._check_search(self.search)
        self.refuse_too_many(len(root.value["stages"].value))
        longest = {
            self.short[key]: max(self.labels[key], key=len) for key in (self.crossed if self.search else self.axes)
        }
        if len(variant_name(longest).encode()) > _MAX_NAME_BYTES:
            raise section.error(
                f"gives its variants names beyond the limit of {_MAX_NAME_BYTES} bytes. Sweep fewer keys."
            )

    def _axis(self, key: str, node: Node) -> Node:
        if isinstance(node.value, dict) and node.value.keys() & {"low", "high"}:
            refuse_unknown_keys(node, keys_of(Range))
            self.ranges[key] = found = validate(Range, Resolver(self.root).resolve(node, ("sweep", key)))
            if not self.search:
                raise node.error(
                    "is a range, which only a search draws from. Add search: {trials: 16}, or list values."
                )
            return node.with_value([node.with_value(found.rounded(end)) for end in (found.low, found.high)])
        if not isinstance(node.value, list) or not node.value:
            raise node.error("needs a list of values, or a range such as {low: 1e-4, high: 1e-2, log: true}.")
        return node

    def _check_search(self, search: Search) -> None:
        for key in set(self.crossed) & self.ranges.keys():
            raise self.axes[key].error("is a range, but every trial runs with each of its values. List them.")
        if not self.space:
            raise self.root.value["search"].error("has nothing to draw. Add a range or a list to sweep, besides seeds.")
        if search.trials > (size := size_of(self.space)):
            raise self.root.nearest("search", "trials").error(
                f"is {search.trials}, but sweep has only {size:.0f} combinations. "
                "Lower it, or remove search to try them all."
            )

    @property
    def space(self) -> Space:
        """What a trial draws from."""
        return {key: self.ranges.get(key, len(self.axes[key].value)) for key in sorted(self.axes.keys() - self.crossed)}

    @property
    def groups(self) -> int:
        """The number of variants, counting those that are judged together as one."""
        return self.search.trials if self.search else int(size_of(self.space))

    def refuse_too_many(self, stages: int) -> None:
        count = self.groups * math.prod(len(self.axes[key].value) for key in self.crossed)
        if count * stages > MAX_STAGES:
            raise (self.root.nearest("search", "trials") if self.search else self.section).error(
                f"has {count:,} variants, which is beyond the limit of {MAX_STAGES:,} stages in all."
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

    def grid(self, *, few: bool) -> Iterator[Combination]:
        """Yield every combination. With `few`, vary only one key at a time."""
        if not few:
            for indices in itertools.product(*(range(len(node.value)) for node in self.axes.values())):
                yield self._combination(dict(zip(self.axes, indices, strict=True)), {})
            return
        first = dict.fromkeys(self.axes, 0)
        yield self._combination(first, {})
        for key, node in reversed(self.axes.items()):
            yield from (self._combination({**first, key: index}, {}) for index in range(1, len(node.value)))

    def corners(self) -> Iterator[Combination]:
        """Yield the first combination, and it with the last value of each key that is not a seed."""
        first = dict.fromkeys(self.axes, 0)
        yield self._combination(first, {})
        for key in self.space:
            if last := len(self.axes[key].value) - 1:
                yield self._combination({**first, key: last}, {})

    def trial(self, number: int, draw: Draw) -> Iterator[Combination]:
        """Yield a trial's combinations: its drawn values, with each seed."""
        listed = {key: int(position) for key, position in draw.items() if key not in self.ranges}
        numbers = {key: value for key, value in draw.items() if key in self.ranges}
        for indices in itertools.product(*(range(len(self.axes[key].value)) for key in self.crossed)):
            yield self._combination({**listed, **dict(zip(self.crossed, indices, strict=True))}, numbers, number)

    def _combination(self, positions: Mapping[str, int], numbers: Draw, trial: int | None = None) -> Combination:
        nodes = {
            key: axis.with_value(numbers[key]) if key in numbers else axis.value[positions[key]]
            for key, axis in self.axes.items()
        }
        root = self.root
        for key in sorted(nodes):  # sections before the keys within them, whatever order they were written in
            root = set_at_key(root, key, nodes[key])
        labels = {key: self.labels[key][positions[key]] for key in nodes if key not in numbers}
        named = {key: label for key, label in labels.items() if trial is None or key in self.crossed}
        start = {} if trial is None else {TRIAL: str(trial)}
        return Combination(
            values={**start, **{self.short[key]: label for key, label in named.items()}},
            root=root,
            swept={key: node.plain() for key, node in nodes.items()},
            shown={
                self.short[key]: node.value if _is_number(node.value) else labels[key]
                for key, node in nodes.items()
                if key not in self.crossed
            },
            group={**start, **{self.short[key]: label for key, label in named.items() if key not in self.crossed}},
        )

    def refuse_ramped_keys(self, ramps: Mapping[str, Collection[str]]) -> None:
        """Raise if a ramp decides a swept key wherever that applies. `ramps` has each stage's ramped keys."""
        for key, node in self.axes.items():
            of_stage = re.fullmatch(r"stages\.([^.]+)\.(.+)", key)
            setting = of_stage[2] if of_stage else key
            stages = [name for name in ramps if not of_stage or name == safe_name(of_stage[1])]
            if len(node.value) > 1 and stages and all(setting in ramps[name] for name in stages):
                raise node.error(
                    f"has no effect, as the ramp of {setting} decides its value. Sweep a point of the ramp instead, "
                    f"as in ramps.{setting}.<step>."
                )

    def refuse_ineffective_keys(self, variants: Sequence[tuple[Values, Any]]) -> None:
        """Raise if a swept key has no effect. `variants` holds each variant's values and resulting settings."""
        for key, node in self.axes.items():
            if len(node.value) > 1 and not _has_effect(self.short[key], variants):
                raise node.error(
                    "has no effect, as a stage overrides it. Write stages.<name>.<key> instead. "
                    "If `untracked` lists it, remove it there."
                )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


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

    def put(node: Node | None, parts: list[Any]) -> Node:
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
        position = _position(str(part), names)
        if position is None or (node.key == "stages" and not rest):
            hint = did_you_mean(part, filter(None, names))
            raise value.error(f'names "{part}", which is not an entry of {node.key} with a key after it.{hint}')
        return node.with_value([put(item, rest) if at == position else item for at, item in enumerate(node.value)])

    first = key.partition(".")[0]
    if first in ("name", "sweep", "search", "ensemble", "debug") or key == "stages":
        raise value.error(f"cannot set {first}.")
    # The key of a ramp has dots of its own, and what follows it is a step.
    ramp = re.fullmatch(r"((?:stages\.[^.]+\.)?ramps)\.(.+?)(?:\.(\d+))?", key)
    path: list[Any] = [*ramp[1].split("."), ramp[2], *([int(ramp[3])] if ramp[3] else [])] if ramp else key.split(".")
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
