"""Works out how a source's names lie against a model's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.errors import StagewiseError, some_of

Shapes = Mapping[str, Any]  # a key's shape, or None where any shape will do


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a key into a prefix and the rest."""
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
    target_by_rest = defaultdict(list)  # by the rest of a target's key, each prefix that it has, and the shape there
    for key, shape in target.items():
        for prefix, rest in _splits(key):
            target_by_rest[rest].append((prefix, shape))
    most = 0
    answers: dict[frozenset[tuple[str, str]], tuple[str, str]] = {}  # prefixes, by the pairs of keys that they match
    for old, rests in sorted(_grouped(source).items(), key=lambda group: (-len(group[1]), len(group[0]))):
        if len(rests) < most:
            break
        matches = defaultdict(list)
        for rest in rests:
            for new, shape in target_by_rest.get(rest, ()):
                if shape is None or shape == source[old + rest]:
                    matches[new].append(rest)
        for new, found in matches.items():
            # Any two layers share `weight` and `bias`; that alone shows nothing, unless one side has no more.
            telling = old == new or any("." in rest for rest in found) or len(found) in (len(source), len(target))
            if telling and len(found) >= most:
                if len(found) > most:
                    answers = {}
                most = len(found)
                answers.setdefault(frozenset((old + rest, new + rest) for rest in found), (old, new))
    return list(answers.values())


def renamed(keys: list[str], renames: Mapping[str, str]) -> dict[str, str]:
    """From each new key to the old one. A rename replaces whole parts, and each `*` stands for one part."""
    names = {key: key for key in keys}
    if not renames:
        return names
    rules = sorted(renames, key=lambda old: (-len(old), old))
    patterns = {old: re.escape(old.strip(".")).replace(r"\*", r"([^.]+)") for old in rules}
    used: set[str] = set()

    def swap(match: re.Match[str]) -> str:
        old = next(old for old, pattern in patterns.items() if re.fullmatch(pattern, match[0]))
        used.add(old)
        starred_parts = (part for part in match.groups() if part is not None)
        return re.sub(r"\*", lambda _: next(starred_parts, "*"), renames[old].strip("."))

    anywhere = re.compile(rf"(?<![^.])(?:{'|'.join(patterns.values())})(?![^.])")  # whole parts only
    names = {key: ".".join(filter(None, anywhere.sub(swap, key).split("."))) for key in keys}
    if unused := [old for old in rules if old not in used]:
        raise StagewiseError(f'has the rename "{unused[0]}", which is no part of a key. There are: {some_of(keys, 4)}.')
    if clashes := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise StagewiseError(f"has renames that give several weights the name {clashes[0]}.")
    return {new: old for old, new in names.items()}
