"""Compares a state dict with a model's, and finds the keys that a pattern matches."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.tensor_files.reading import LazyTensor
from stagewise.weights.loading.key_forms import in_form_of

Shapes = Mapping[str, Any]  # a key's shape, or None for any shape


@dataclass(frozen=True)
class Match:
    """How the keys of a source fit those of a model."""

    loaded: list[str]
    missing: list[str]  # in the model only
    unexpected: list[str]  # in the source only
    other_shape: list[str]  # descriptions with both shapes


def match(source: Mapping[str, Any], target: Mapping[str, Any]) -> Match:
    loaded, other_shape = [], []
    shared_keys = [key for key in target if key in source]
    for key in shared_keys:
        old, new = source[key], target[key]
        comparable = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and not is_lazy(new)
        if comparable and old.shape != new.shape:
            other_shape.append(f"{key} was {list(old.shape)} and is {list(new.shape)}")
        else:
            loaded.append(key)
    missing = [key for key in target if key not in source]
    return Match(loaded, missing, [key for key in source if key not in target], other_shape)


def load_state(module: torch.nn.Module, state: Mapping[str, Any]) -> Match:
    """Load the state non-strictly. The module decides what fits, as it may resize a buffer or have extra state."""
    own = module.state_dict(keep_vars=True)
    state = in_form_of(own, state)
    expected = match(state, own)
    try:
        result = module.load_state_dict(state, strict=False)
    except RuntimeError:
        if not expected.other_shape:
            raise
        return expected
    missing, unexpected = result or (expected.missing, expected.unexpected)  # an override may return nothing
    return Match([key for key in state if key not in unexpected], list(missing), list(unexpected), [])


def mismatched_keys(found: Match, *, strict: bool, added_later: tuple[str, ...] = ()) -> list[str]:
    """Return the keys that make a load fail. `added_later` holds the prefixes of submodules not yet created."""
    if strict:
        return [
            *found.other_shape,
            *found.missing,
            *(key for key in found.unexpected if not key.startswith(added_later)),
        ]
    return list(found.other_shape)


def storage_identity(tensor: torch.Tensor) -> Any:
    """Return a value that is equal for tied tensors."""
    if isinstance(tensor, LazyTensor):
        return tensor.stored
    if hasattr(tensor, "device_mesh"):  # a DTensor, whose local shard may be empty
        return id(tensor._local_tensor.untyped_storage()), tensor.shape  # type: ignore[attr-defined]  # noqa: SLF001
    if is_lazy(tensor) or tensor.is_sparse or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def untied_pair(source: Mapping[str, Any], target: Mapping[str, Any]) -> tuple[str, str] | None:
    """Two keys that the target ties, and for which the source has different values."""
    first: dict[Any, str] = {}
    for key, tensor in target.items():
        if isinstance(tensor, torch.Tensor) and isinstance(source.get(key), torch.Tensor):
            twin = first.setdefault(storage_identity(tensor), key)
            if twin != key and not torch.equal(source[twin], source[key]):
                return twin, key
    return None


def matching_keys(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [key for key in keys if any(fnmatchcase(key, pattern) for pattern in patterns)]


def unmatched(keys: Sequence[str], pattern: str) -> str | None:
    """Return an error message if the pattern matches no key, or else None."""
    if matching_keys(keys, [pattern]):
        return None
    if matching_keys(keys, [f"{pattern}.*"]):
        hint = f' To match everything under it, write "{pattern}.*".'
    else:
        hint = did_you_mean(pattern, keys) or f" Its keys are: {some_of(keys)}."
    return f'is "{pattern}", which matches no key of the model.{hint}'


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Yield every split of a key into a dotted prefix and the rest."""
    yield "", key
    for dot in re.finditer(r"\.", key):
        yield key[: dot.end()], key[dot.end() :]


def _grouped(shapes: Shapes) -> dict[str, list[str]]:
    """Map each prefix to the remainders of the keys that have it."""
    groups = defaultdict(list)
    for key in shapes:
        for prefix, rest in _splits(key):
            groups[prefix].append(rest)
    return groups


def best_prefixes(source: Shapes, target: Shapes) -> list[tuple[str, str]]:
    """Return the (source, target) prefixes under which most tensors match in name and shape; several in a tie."""
    target_by_rest = defaultdict(list)  # maps the rest of a key to its (prefix, shape) pairs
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
            # Any two layers share `weight` and `bias`, so that alone is no evidence, unless one side has nothing else.
            telling = old == new or any("." in rest for rest in found) or len(found) in (len(source), len(target))
            if telling and len(found) >= most:
                if len(found) > most:
                    answers = {}
                most = len(found)
                answers.setdefault(frozenset((old + rest, new + rest) for rest in found), (old, new))
    return list(answers.values())


def renamed(keys: list[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Map each new key to the old one. A rename replaces whole dotted parts, and each `*` matches one part."""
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
        raise StagewiseError(f'has the rename "{unused[0]}", which matches no key. The keys are: {some_of(keys, 4)}.')
    if clashes := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise StagewiseError(f"has renames that give several weights the name {clashes[0]}.")
    return {new: old for old, new in names.items()}
