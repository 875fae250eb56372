"""A checkpoint that several processes have written is a folder. This is its form, which needs no torch to read.

The large tensors lie in the files of torch.distributed.checkpoint. All else is in the outline: a checkpoint like any
other, in which a text stands for each of those tensors.
"""

from typing import Any

OUTLINE = "outline.ckpt"
_MARK = "\0share "


def stand_in(name: str) -> str:
    return _MARK + name


def name_of_share(value: Any) -> str | None:
    """The name of the tensor that the value stands for, if it does."""
    return value.removeprefix(_MARK) if isinstance(value, str) and value.startswith(_MARK) else None
