"""Opens a stage's checkpoint in any of its forms, without torch and without reading a tensor.

- A file from `torch.save`.
- Under fsdp, a folder. Its large tensors are in the files of torch.distributed.checkpoint. The rest is in
  outline.ckpt, a checkpoint like any other in which a placeholder names each of those tensors.
- Under an adapter, a resume checkpoint has None for each frozen weight, and names it in the stage's frozen.ckpt.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from stagewise.checkpoints import checksums
from stagewise.nested import tree_map
from stagewise.store.folders import FROZEN_WEIGHTS
from stagewise.store.migrations import format_1
from stagewise.tensor_files import torch_archives
from stagewise.tensor_files.distributed import read_by_name
from stagewise.tensor_files.unpickling import simplified

FROZEN_KEY = "frozen_weights"
OUTLINE = "outline.ckpt"
_MARK = "\0share "


class FrozenReference(TypedDict):
    """checkpoint["frozen_weights"]."""

    checksum: str  # of frozen.ckpt
    names: dict[str, dict[str, str]]  # by the checkpoint's entry and the key within it, the key in frozen.ckpt


def open_file(path: Path) -> tuple[Any, list[Path]]:
    """The contents of any file from `torch.save`, with `StoredTensor` for tensors; and the files that hold them."""
    content = simplified(torch_archives.read_zip(path))
    return content, [path, *complete(content, path, lambda file: open_file(file)[0])]


def open_folder(folder: Path) -> tuple[Any, list[Path]]:
    """The same for a sharded checkpoint."""
    checksums.read_trailer(folder)
    shards, files = read_by_name(folder)
    content = with_shards(simplified(torch_archives.read_zip(folder / OUTLINE)), shards.__getitem__)
    return content, [folder / OUTLINE, *files, *complete(content, folder, lambda file: open_file(file)[0])]


def placeholder(name: str) -> str:
    return _MARK + name


def with_shards(outline: Any, tensor_named: Callable[[str], Any]) -> Any:
    """The outline with a tensor for each placeholder."""

    def filled(value: Any) -> Any:
        return tensor_named(value.removeprefix(_MARK)) if isinstance(value, str) and value.startswith(_MARK) else value

    return tree_map(filled, outline)


def complete(checkpoint: Any, path: Path, read: Callable[[Path], Mapping[str, Any]]) -> list[Path]:
    """Bring the checkpoint from `path` to the current format, with its frozen weights. Returns the other files used."""
    format_1.upgrade_checkpoint(checkpoint)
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
