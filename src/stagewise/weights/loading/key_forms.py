"""Matches the keys that `torch.compile`, pruning, `weight_norm` and `spectral_norm` give to the same weight."""

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from stagewise.weights.formats.weight_entries import uncompiled

_WEIGHT, _MASK = "_orig", "_mask"
# Maps a parametrization's suffixes to those of the older, hook-based form.
_ENDINGS = {".original0": "_g", ".original1": "_v", ".original": "_orig", ".0._u": "_u", ".0._v": "_v"}
_PARAMETRIZED = re.compile(rf"((?:.+\.)?)parametrizations\.(\w+)({'|'.join(map(re.escape, _ENDINGS))})")


def pruned_keys(keys: Collection[str]) -> list[str]:
    """The plain keys of the weights that `torch.nn.utils.prune` has split."""
    stems = (key.removesuffix(_WEIGHT) for key in keys if key.endswith(_WEIGHT))
    return [stem for stem in stems if stem + _MASK in keys]


def is_half_of(key: str, plain_keys: Collection[str]) -> bool:
    """Whether the key is that of a pruned weight or of its mask, and the weight is among the plain keys."""
    return key.endswith((_WEIGHT, _MASK)) and key[: -len(_MASK)] in plain_keys


def own_names(names: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Map each name that the model has only in a different form to that form."""
    if not (unknown := [name for name in names if name not in own]):
        return {}
    by_plain = {uncompiled(name): name for name in own}
    forms = ((name, form) for name in unknown for form in (uncompiled(name).removesuffix(_WEIGHT), uncompiled(name)))
    return {name: by_plain[form] for name, form in forms if form in by_plain}


def in_form_of(own: Collection[str], state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the state with the model's `own` keys. A pruned weight is masked if the model's is not pruned."""
    own_plain, plain = set(map(uncompiled, own)), set(map(uncompiled, state))
    if not (pruned_keys(state) or any(key not in own and uncompiled(key) in own_plain for key in state)):
        return state
    found = OrderedDict(state)
    vars(found).update(getattr(state, "__dict__", {}))
    for key in pruned_keys(state):
        if uncompiled(key) in own_plain:
            found[key] = found.pop(key + _WEIGHT) * found.pop(key + _MASK)
        elif uncompiled(key) in plain:
            found.pop(key, None)
    for key, own_key in own_names(found, own).items():
        found[own_key] = found.pop(key)
    return found


def prune_like(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Prune the weights that are pruned in the state, and load weight and mask. Parameters keep their identity."""
    for key in pruned_keys(state):
        from torch.nn.utils import prune

        path, _, name = uncompiled(key).rpartition(".")
        owners = [part for at, part in module.named_modules() if uncompiled(f"{at}.") == f"{path}."]
        weight = dict(owners[-1].named_parameters(recurse=False)).get(name) if owners else None
        if weight is not None and weight.shape == state[key + _WEIGHT].shape:
            prune.identity(owners[-1], name)
            weight.data.copy_(state[key + _WEIGHT])
            owners[-1].get_buffer(name + _MASK).copy_(state[key + _MASK])


def _older_name(name: str) -> str | None:
    match = _PARAMETRIZED.fullmatch(name)
    return match[1] + match[2] + _ENDINGS[match[3]] if match else None


def older_names(names: Collection[str], other_side: Collection[str]) -> dict[str, str]:
    """Map each name to the one to match it by: its older form if the other side has only that, or else itself."""
    leaves = {name.rpartition(".")[2] for name in other_side}
    chosen = {}
    for name in names:
        older = _older_name(name)
        is_wanted = older and older.rpartition(".")[2] in leaves and name.rpartition(".")[2] not in leaves
        chosen[name] = older if older and is_wanted else name
    return chosen
