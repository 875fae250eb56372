"""Matches today's settings, which hold references to secrets, with stored ones that hold the values.

Format 1 counted a secret's value in fingerprints, and wrote it into config.yaml and checkpoints.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stagewise import secret_values
from stagewise.nested import children, tree_map

# The third kind is a marker for a folder, which a task's stored settings hold as a path.
_OPEN_PART = re.compile(
    rf"(\$\{{secret:[^{{}}]*\}}|{secret_values.URL.pattern}|\U000f0010.*?\U000f0011|\U000f0012)", re.DOTALL
)


def stored_values(today: Any, stored: Any) -> dict[str, str]:
    """For each reference and each URL in `today`, the text with the secret that `stored` has in its place."""
    return dict(_pairs(today, stored))


def _pairs(today: Any, stored: Any) -> Iterator[tuple[str, str]]:
    if isinstance(today, dict | list) and type(today) is type(stored):
        others = dict(children(stored))
        for key, item in children(today):
            yield from _pairs(item, others.get(key))
    elif isinstance(today, str) and isinstance(stored, str) and today != stored:
        parts = _OPEN_PART.split(today)
        match = re.fullmatch("(.*)".join(map(re.escape, parts[::2])), stored, re.DOTALL)
        for part, value in zip(parts[1::2], match.groups(), strict=True) if match else ():
            if part != value and _can_stand_for(part, value):
                yield part, value


def _can_stand_for(part: str, value: str) -> bool:
    if not secret_values.REFERENCE.search(part):
        return secret_values.public_urls(value) == part
    fixed = re.split(r"\$\{secret:[^{}]*\}", part)
    return bool(value and re.fullmatch(".+".join(map(re.escape, fixed)), value, re.DOTALL))


def with_values(today: Any, values: Mapping[str, str]) -> Any:
    """Today's settings as format 1 had them."""

    def filled(text: Any) -> Any:
        return _OPEN_PART.sub(lambda part: values.get(part[0], part[0]), text) if isinstance(text, str) else text

    return tree_map(filled, today)


def with_references(stored: Any, today: Any) -> Any:
    """Stored settings with today's text wherever that differs only in its secrets."""
    if isinstance(stored, dict) and isinstance(today, dict):
        return {key: with_references(item, today.get(key)) for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(today, list):
        others = dict(enumerate(today))
        return [with_references(item, others.get(index)) for index, item in enumerate(stored)]
    return today if isinstance(today, str) and with_values(today, stored_values(today, stored)) == stored else stored
