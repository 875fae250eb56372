"""Makes users' names safe for rules and folders, and matches metric names with the logged ones."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

from stagewise.config.tree import Node
from stagewise.errors import did_you_mean

MAX_NAME = 80
STAGE_SOURCE = "stage:"
"""The prefix of a stage's name in `init`."""
VALIDATION_PREFIX = "val_"

# Spellings of a metric to try, in order. {name} is the name in the config, and {bare} is that without `val_`.
AFTER_TRAINING = ("{name}", "{bare}", "val_{name}")
"""For validation.json, which has only validation metrics."""
VALIDATION_ONLY = ("val_{name}", "val/{name}", "validation/{name}", "validation_{name}")
"""For use during training, when the bare name may be a training metric."""
DURING_TRAINING = (*VALIDATION_ONLY, "{name}")


def safe_name(name: str) -> str:
    """Return a name that is valid both within a Python identifier and as a folder name, without a leading `_`."""
    letters = (char if f"a{char}".isidentifier() else " " for char in unicodedata.normalize("NFKC", name))
    return re.sub(" +", "_", "".join(letters)).strip("_")


def safe_run_name(name: str) -> str:
    """Like `safe_name`, but keep inner hyphens and dots, as a run's name is not used in rule names."""
    return re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", name)).strip("._-")


def checked_name(node: Node, make_safe: Callable[[str], str]) -> str:
    """The node's text, made safe."""
    name = make_safe(node.value) if isinstance(node.value, str) else ""
    if not name:
        raise node.error("needs at least one letter or digit.")
    if len(name.encode()) > MAX_NAME:
        raise node.error(f"is longer than the limit of {MAX_NAME} bytes.")
    return name


def find_metric(name: str, logged: Collection[str], spellings: Sequence[str]) -> str | None:
    """The first spelling of `name` that is among the logged names."""
    for spelling in spellings:
        candidate = spelling.format(name=name, bare=name.removeprefix(VALIDATION_PREFIX))
        if candidate in logged:
            return candidate
    return None


def suggest_metric(name: str, logged: Collection[str]) -> str:
    """Return a hint for an unknown metric name, with a leading space."""
    return did_you_mean(name, logged) or f" There are: {', '.join(logged) or 'none'}."
