"""The two sets of names that PyTorch has for the tensors of `weight_norm` and `spectral_norm`."""

import re
from collections.abc import Collection

# What follows the name of the weight: as a parametrization, and in the older form.
_ENDINGS = {".original0": "_g", ".original1": "_v", ".original": "_orig", ".0._u": "_u", ".0._v": "_v"}
_PARAMETRIZED = re.compile(rf"((?:.+\.)?)parametrizations\.(\w+)({'|'.join(map(re.escape, _ENDINGS))})")


def _older_name(name: str) -> str | None:
    match = _PARAMETRIZED.fullmatch(name)
    return match[1] + match[2] + _ENDINGS[match[3]] if match else None


def older_names(names: Collection[str], other_side: Collection[str]) -> dict[str, str]:
    """From each name to the one to match it by: its older form, if the other side has only that form."""
    leaves = {name.rpartition(".")[2] for name in other_side}
    chosen = {}
    for name in names:
        older = _older_name(name)
        is_wanted = older and older.rpartition(".")[2] in leaves and name.rpartition(".")[2] not in leaves
        chosen[name] = older if older and is_wanted else name
    return chosen
