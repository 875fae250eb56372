"""Users' names, made safe for rules and folders."""

import re
import unicodedata
from collections.abc import Callable

from stagewise.config.tree import Node

MAX_NAME = 80
STAGE_SOURCE = "stage:"
"""What stands before a stage's name in `init`."""


def safe_name(name: str) -> str:
    """A name that is both a Python identifier's tail and a single folder name, without a leading `_`."""
    letters = (char if f"a{char}".isidentifier() else " " for char in unicodedata.normalize("NFKC", name))
    return re.sub(" +", "_", "".join(letters)).strip("_")


def safe_run_name(name: str) -> str:
    """A run's name is no rule's name, so it keeps inner hyphens and dots."""
    return re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", name)).strip("._-")


def checked_name(node: Node, make_safe: Callable[[str], str]) -> str:
    """The node's text, made safe."""
    name = make_safe(node.value) if isinstance(node.value, str) else ""
    if not name:
        raise node.error("needs at least one letter or digit.")
    if len(name.encode()) > MAX_NAME:
        raise node.error(f"is longer than the limit of {MAX_NAME} bytes.")
    return name
