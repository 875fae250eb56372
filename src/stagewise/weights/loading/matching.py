"""Compares a state dict with a model's, and finds the keys that a pattern matches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from stagewise.errors import did_you_mean, some_of
from stagewise.tensor_files.reading import LazyTensor
from stagewise.weights.loading.key_forms import in_form_of


@dataclass(frozen=True)
class Match:
    """How the keys of a source fit those of a model."""

    loaded: list[str]
    missing: list[str]  # in the model only
    unexpected: list[str]  # in the source only
    other_shape: list[str]  # described, with both shapes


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
    """Load what fits. The module decides what does: it may resize a buffer, or take any shape as its extra state."""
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
    """The keys that keep a load from succeeding. `added_later` has the prefixes of submodules that are yet to come."""
    if strict:
        return [
            *found.other_shape,
            *found.missing,
            *(key for key in found.unexpected if not key.startswith(added_later)),
        ]
    return list(found.other_shape)


def storage_identity(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are tied."""
    if isinstance(tensor, LazyTensor):
        return tensor.stored
    if hasattr(tensor, "device_mesh"):  # a process's share, which may have no rows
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
    """What to tell the user if the pattern matches nothing."""
    if matching_keys(keys, [pattern]):
        return None
    if matching_keys(keys, [f"{pattern}.*"]):
        hint = f' For all that is under it, write "{pattern}.*".'
    else:
        hint = did_you_mean(pattern, keys) or f" Its keys are: {some_of(keys)}."
    return f'is "{pattern}", which matches no key of the model.{hint}'
