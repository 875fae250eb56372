"""Looks into stored checkpoints for the evidence of a fault, without torch, and ignoring those that are damaged."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.store.folders import StageFolder
from stagewise.store.migrations.format_1 import upgrade_checkpoint
from stagewise.tensor_files.torch_archives import read_zip
from stagewise.tensor_files.unpickling import simplified


def contents(file: Path, only_with: bytes) -> dict[str, Any] | None:
    """Read a `torch.save` file. Return {} if it lacks the bytes `only_with`, a quick test; None if unreadable."""
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # damage can show as any error
        (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return dict(simplified(read_zip(file))) if only_with in archive.read(member) else {}
    return None


def newest_checkpoint(folder: StageFolder, only_with: bytes = b"") -> dict[str, Any]:
    """Return the stage's result, or else its newest readable checkpoint. Empty if that lacks the bytes `only_with`."""
    for path in (folder.checkpoint, *sorted(folder.checkpoints.glob("step-*"), reverse=True)):
        if (checkpoint := contents(path / "outline.ckpt" if path.is_dir() else path, only_with)) is not None:
            upgrade_checkpoint(checkpoint)
            return checkpoint
    return {}
