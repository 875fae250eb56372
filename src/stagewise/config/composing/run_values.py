"""The values that Hydra makes up for each run, such as its folder and the time. They count in no fingerprint.

Within a composed text they stand between two markers, until the planner takes the text apart.
"""

import re
from typing import Any

from stagewise.config.result_references import OUT_MARKER
from stagewise.nested import tree_leaves, tree_map

HYDRA_FOLDER = "hydra"
"""A stage's `${hydra:runtime.output_dir}`, within its folder."""

# Characters for private use, which no config holds.
_OPEN = "\U000f0013"
_CLOSE = "\U000f0014"
_MARKED = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")
_STAND_IN = "<of the run>"  # part of fingerprints, so it never changes


def marked(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


OUTPUT_FOLDER = marked(OUT_MARKER)


def has_run_values(value: Any) -> bool:
    return any(isinstance(text, str) and _OPEN in text for text in tree_leaves(value))


def with_stand_ins(value: Any) -> Any:
    """A plain value as fingerprints count it."""
    return tree_map(lambda text: _MARKED.sub(_STAND_IN, text) if isinstance(text, str) else text, value)


def with_run_values(value: Any, output_folder: str) -> Any:
    """A plain value as a job gets it."""

    def unmarked(match: re.Match[str]) -> str:
        return match[1].replace(OUT_MARKER, output_folder)

    return tree_map(lambda text: _MARKED.sub(unmarked, text) if isinstance(text, str) else text, value)
