"""Finds the logged metric that a name in the config means: `loss` may be logged as `val_loss`."""

from collections.abc import Collection, Sequence

from stagewise.errors import did_you_mean

VALIDATION_PREFIX = "val_"

# Each is the spellings to try, in order. {name} is the config's name, and {bare} is that without `val_`.
AFTER_TRAINING = ("{name}", "{bare}", "val_{name}")
"""In validation.json, where every metric is the validation's."""
VALIDATION_ONLY = ("val_{name}", "val/{name}", "validation/{name}", "validation_{name}")
"""During training, where the name alone may be that of a training metric."""
DURING_TRAINING = (*VALIDATION_ONLY, "{name}")


def find_metric(name: str, logged: Collection[str], spellings: Sequence[str]) -> str | None:
    """The first spelling of `name` that is among the logged names."""
    for spelling in spellings:
        candidate = spelling.format(name=name, bare=name.removeprefix(VALIDATION_PREFIX))
        if candidate in logged:
            return candidate
    return None


def suggest_metric(name: str, logged: Collection[str]) -> str:
    """A sentence for the error about a metric that was not found, with a leading space."""
    return did_you_mean(name, logged) or f" There are: {', '.join(logged) or 'none'}."
