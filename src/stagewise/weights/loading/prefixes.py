"""Works out how a source's names lie against a model's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.errors import StagewiseError, some_of

Shapes = Mapping[str, Any]  # a key's shape, or None where any shape will do


def _splits(key: str) -> Iterator[tuple[str, str]]:
    yield "", key
    for dot in re.finditer(r"\.", key):
        yield key[: dot.end()], key[dot.end() :]


def _grouped(shapes: Shapes) -> dict[str, list[str]]:
    """For each prefix, the rest of each key that has it."""
    groups = defaultdict(list)
    for key in shapes:
        for prefix, rest in _splits(key):
            groups[prefix].append(rest)
    return groups


def best_prefixes(source: Shapes, target: Shapes) -> list[tuple[str, str]]:
    """The source and target prefixes under which most tensors agree in name and shape; several if answers tie."""
    holders = defaultdict(list)
    for key, shape in target.items():
        for prefix, rest in _splits(key):
            holders[rest].append((prefix, shape))
    most, answers = 0, dict[frozenset[tuple[str, str]], tuple[str, str]]()
    for old, rests in sorted(_grouped(source).items(), key=lambda group: (-len(group[1]), len(group[0]))):
        if len(rests) < most:
            break
        matches = defaultdict(list)
        for rest in rests:
            for new, shape in holders.get(rest, ()):
                if shape is None or shape == source[old + rest]:
                    matches[new].append(rest)
        for new, found in matches.items():
            # Any two layers share `weight` and `bias`; that alone shows nothing, unless one side has no more.
            telling = old == new or any("." in rest for rest in found) or len(found) in (len(source), len(target))
            if telling and len(found) >= most:
                answers = answers if len(found) == most else {}
                most = len(found)
                answers.setdefault(frozenset((old + rest, new + rest) for rest in found), (old, new))
    return list(answers.values())


def renamed(keys: list[str], renames: Mapping[str, str]) -> dict[str, str]:
    """From each new key to the old one. A rename replaces whole parts, and each `*` stands for one part."""
    names = {key: key for key in keys}
    if not renames:
        return names
    rules = sorted(renames, key=lambda old: (-len(old), old))
    patterns = [re.escape(old.strip(".")).replace(r"\*", r"([^.]+)") for old in rules]
    used: set[str] = set()

    def swap(match: re.Match[str]) -> str:
        found = ((old, re.fullmatch(pattern, match[0])) for old, pattern in zip(rules, patterns, strict=True))
        old, parts = next((old, iter(inner.groups())) for old, inner in found if inner)
        used.add(old)
        return re.sub(r"\*", lambda _: next(parts, "*"), renames[old].strip("."))

    anywhere = re.compile(rf"(?<![^.])(?:{'|'.join(patterns)})(?![^.])")
    names = {key: ".".join(filter(None, anywhere.sub(swap, key).split("."))) for key in keys}
    if unused := [old for old in rules if old not in used]:
        raise StagewiseError(f'has the rename "{unused[0]}", which is no part of a key. There are: {some_of(keys, 4)}.')
    if clashes := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise StagewiseError(f"has renames that give several weights the name {clashes[0]}.")
    return {new: old for old, new in names.items()}
