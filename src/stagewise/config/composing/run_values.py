"""Values that Hydra generates for each run, such as the output folder and the time. They are not fingerprinted.

Within a composed string they are enclosed in two markers, which the planner removes.
"""

import re
from typing import Any

from stagewise.config.result_references import OUT_MARKER
from stagewise.nested import tree_leaves, tree_map

HYDRA_FOLDER = "hydra"
"""A stage's `${hydra:runtime.output_dir}`, within its folder."""

# Unicode private-use characters, which do not occur in configs.
_OPEN = "\U000f0013"
_CLOSE = "\U000f0014"
_MARKED = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")
_PLACEHOLDER = "<of the run>"  # part of fingerprints, so it never changes


def marked(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


OUTPUT_FOLDER = marked(OUT_MARKER)


def has_run_values(value: Any) -> bool:
    return any(isinstance(text, str) and _OPEN in text for text in tree_leaves(value))


def with_placeholders(value: Any) -> Any:
    """Replace each run value with a fixed placeholder, for fingerprinting."""
    return tree_map(lambda text: _MARKED.sub(_PLACEHOLDER, text) if isinstance(text, str) else text, value)


def with_run_values(value: Any, output_folder: str) -> Any:
    """Replace each marked run value with the real one, for a job."""

    def unmarked(match: re.Match[str]) -> str:
        return match[1].replace(OUT_MARKER, output_folder)

    return tree_map(lambda text: _MARKED.sub(unmarked, text) if isinstance(text, str) else text, value)
