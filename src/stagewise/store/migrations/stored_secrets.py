"""Matches current settings, which hold references to secrets, with stored ones that hold the values.

Format 1 included a secret's value in fingerprints, and wrote it into config.yaml and checkpoints.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stagewise import secret_values
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import EVALUATED
from stagewise.nested import children, tree_map
from stagewise.plan.fingerprints import digest, evaluation_parts, validation_identity
from stagewise.plan.planning_context import StoredStage
from stagewise.plan.stages import LocatedSource

# Matches a secret, a URL or a folder marker. A task's stored settings have a path in place of the marker.
_VARIABLE_PART = re.compile(
    rf"(\$\{{secret:[^{{}}]*\}}|{secret_values.URL.pattern}|\U000f0010.*?\U000f0011|\U000f0012)", re.DOTALL
)


def former_digests(
    fingerprinted: Settings, settings: Settings, lineage_of: Callable[..., str], stages: Sequence[StoredStage]
) -> tuple[Settings, dict[str, str]]:
    """Match a stage with a stored one. Return its settings without secrets, and its digests mapped to the stored."""
    plain = with_references(fingerprinted.plain(), settings.plain())
    if plain != fingerprinted.plain():  # an untracked key has taken its value from such a result
        fingerprinted = Settings.model_validate(plain)
    lineage = lineage_of(fingerprinted)
    for stored in sorted(stages, key=lambda stored: not stored.is_done):
        if stored.lineage == lineage:
            break
        if lineage in stored.former_digests:
            return fingerprinted, dict(stored.former_digests)
        if values := _stored_values(plain, dict(stored.fingerprinted)):
            old = Settings.model_validate(_with_values(plain, values))
            if lineage_of(old, {url: LocatedSource(identity=url) for url in values.values()}) == stored.lineage:
                measured = zip(_evaluation_digests(fingerprinted), _evaluation_digests(old), strict=True)
                return fingerprinted, {lineage: stored.lineage, **dict(measured)}
    return fingerprinted, {}


def _evaluation_digests(settings: Settings) -> list[str]:
    return [validation_identity(settings), *(digest(evaluation_parts(settings, split)) for split in EVALUATED)]


def task_fingerprint(parts: dict[str, Any], settings: dict[str, Any], tasks: Mapping[str, object]) -> str:
    """Return the fingerprint of the stored task that matches, or else the digest of `parts`."""
    if digest(parts) not in tasks:
        for fingerprint, stored in tasks.items():
            if digest(_with_values(parts, _stored_values(settings, stored))) == fingerprint:
                return fingerprint
    return digest(parts)


def _stored_values(new: Any, stored: Any) -> dict[str, str]:
    """Map each reference and URL in `new` to the text, with the secret, that `stored` has in its place."""
    return dict(_pairs(new, stored))


def _pairs(new: Any, stored: Any) -> Iterator[tuple[str, str]]:
    if isinstance(new, dict | list) and type(new) is type(stored):
        others = dict(children(stored))
        for key, item in children(new):
            yield from _pairs(item, others.get(key))
    elif isinstance(new, str) and isinstance(stored, str) and new != stored:
        parts = _VARIABLE_PART.split(new)
        match = re.fullmatch("(.*)".join(map(re.escape, parts[::2])), stored, re.DOTALL)
        for part, value in zip(parts[1::2], match.groups(), strict=True) if match else ():
            if part != value and _can_expand_to(part, value):
                yield part, value


def _can_expand_to(part: str, value: str) -> bool:
    if not secret_values.REFERENCE.search(part):
        return secret_values.public_urls(value) == part
    fixed = re.split(r"\$\{secret:[^{}]*\}", part)
    return bool(value and re.fullmatch(".+".join(map(re.escape, fixed)), value, re.DOTALL))


def _with_values(new: Any, values: Mapping[str, str]) -> Any:
    """Return the current settings as format 1 stored them, with the secrets filled in."""

    def filled(text: Any) -> Any:
        return _VARIABLE_PART.sub(lambda part: values.get(part[0], part[0]), text) if isinstance(text, str) else text

    return tree_map(filled, new)


def with_references(stored: Any, new: Any) -> Any:
    """Return the stored settings, with the current text wherever the two differ only in secrets."""
    if isinstance(stored, dict) and isinstance(new, dict):
        return {key: with_references(item, new.get(key)) for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(new, list):
        others = dict(enumerate(new))
        return [with_references(item, others.get(index)) for index, item in enumerate(stored)]
    return new if isinstance(new, str) and _with_values(new, _stored_values(new, stored)) == stored else stored
