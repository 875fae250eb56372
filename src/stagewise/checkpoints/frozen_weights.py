"""Gives a resume checkpoint the frozen weights back that lie under an adapter, and that its stage stores only once.

Such a checkpoint has None in their place, and an entry that says where in the stage's frozen.ckpt each one is.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from stagewise.checkpoints import checksums
from stagewise.store.folders import FROZEN_WEIGHTS

FROZEN_KEY = "frozen_weights"


class FrozenReference(TypedDict):
    """checkpoint["frozen_weights"]."""

    checksum: str  # of frozen.ckpt
    names: dict[str, dict[str, str]]  # by the checkpoint's entry and the key within it, the key in frozen.ckpt


def fill_in(checkpoint: Any, path: Path, read: Callable[[Path], Mapping[str, Any]]) -> list[Path]:
    """Complete the checkpoint that was read from `path`. Returns the other files that this took."""
    if not (isinstance(checkpoint, dict) and "stagewise" in checkpoint and FROZEN_KEY in checkpoint):
        return []
    reference: FrozenReference = checkpoint.pop(FROZEN_KEY)
    file = path.resolve().parent.parent / FROZEN_WEIGHTS
    if not is_intact(file, reference["checksum"]):
        raise checksums.DamagedCheckpoint(
            f"{path} needs {file}, which holds the frozen weights under its adapter, and is missing or damaged. "
            f"Restore that file from a backup. To start the stage again, remove {path.parent} or use --forcerun."
        )
    weights = read(file)["state_dict"]
    for entry, names in reference["names"].items():
        checkpoint[entry].update({key: weights[name] for key, name in names.items()})
    return [file]


def is_intact(file: Path, checksum: str | None = None) -> bool:
    """Whether the file is there and whole, and has this checksum if one is given."""
    try:
        found = checksums.verify(file).checksum
    except (FileNotFoundError, checksums.DamagedCheckpoint):
        return False
    return checksum in (None, found)
