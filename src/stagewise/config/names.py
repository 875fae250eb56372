"""Users' names, made safe for rules and folders."""

import re
import unicodedata

STAGE_SOURCE = "stage:"
"""What stands before a stage's name in `init`."""


def safe_name(name: str) -> str:
    """A name that is both a Python identifier's tail and a single folder name, without a leading `_`."""
    letters = (char if f"a{char}".isidentifier() else " " for char in unicodedata.normalize("NFKC", name))
    return re.sub(" +", "_", "".join(letters)).strip("_")


def safe_run_name(name: str) -> str:
    """A run's name is no rule's name, so it keeps inner hyphens and dots."""
    return re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", name)).strip("._-")
