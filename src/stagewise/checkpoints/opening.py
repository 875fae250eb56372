"""Opens a stage's checkpoint in any of its forms, without importing torch or reading a tensor.

- A file from `torch.save`.
- Under fsdp or zero, a folder. Its large tensors are in the files of torch.distributed.checkpoint. The rest is in
  outline.ckpt, an ordinary checkpoint in which a placeholder names each of those tensors.
- Under an adapter, a resume checkpoint has None for each frozen weight, and refers to the stage's frozen.ckpt.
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
    """The schema of checkpoint["frozen_weights"]."""

    checksum: str  # of frozen.ckpt
    names: dict[str, dict[str, str]]  # maps an entry, then a key within it, to the key in frozen.ckpt


def open_file(path: Path) -> tuple[Any, list[Path]]:
    """Return a `torch.save` file's contents, with `StoredTensor` for tensors, and the files that hold them."""
    content = simplified(torch_archives.read_zip(path))
    return content, [path, *complete(content, path, lambda file: open_file(file)[0])]


def open_folder(folder: Path) -> tuple[Any, list[Path]]:
    """Like `open_file`, for a sharded checkpoint."""
    checksums.read_trailer(folder)
    shards, files = read_by_name(folder)
    content = with_shards(simplified(torch_archives.read_zip(folder / OUTLINE)), shards.__getitem__)
    return content, [folder / OUTLINE, *files, *complete(content, folder, lambda file: open_file(file)[0])]


def placeholder(name: str) -> str:
    return _MARK + name


def with_shards(outline: Any, tensor_named: Callable[[str], Any]) -> Any:
    """Return the outline with each placeholder replaced by its tensor."""

    def filled(value: Any) -> Any:
        return tensor_named(value.removeprefix(_MARK)) if isinstance(value, str) and value.startswith(_MARK) else value

    return tree_map(filled, outline)


def complete(checkpoint: Any, path: Path, read: Callable[[Path], Mapping[str, Any]]) -> list[Path]:
    """Upgrade the checkpoint's format and fill in its frozen weights, in place. Return the extra files used."""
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
    """Whether the file exists, is undamaged, and has this checksum if one is given."""
    try:
        found = checksums.verify(file).checksum
    except (FileNotFoundError, checksums.DamagedCheckpoint):
        return False
    return checksum in (None, found)
