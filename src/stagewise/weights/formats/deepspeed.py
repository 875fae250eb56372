"""Reads DeepSpeed checkpoints. ZeRO stages 1 and 2 keep the whole model in one file; stage 3 does not."""

from pathlib import Path
from typing import Any

from stagewise.tensor_files.stored_tensors import StoredTensor, UnreadableCheckpoint

WEIGHTS_KEY = "module"
_MARKS = ("ds_version", "ds_config", "param_shapes")
_REMEDY = "Join them with the zero_to_fp32.py that DeepSpeed wrote beside them, and use its result."


def model_file(folder: Path) -> Path | None:
    """Return the model's file if DeepSpeed wrote `folder`, in which the file `latest` names the newest subfolder."""
    latest = folder / "latest"
    if latest.is_file() and latest.stat().st_size < 256:
        folder = folder / Path(latest.read_text(errors="replace").strip()).name
    elif (folder / "checkpoint").is_dir():  # Lightning's name for the subfolder
        folder = folder / "checkpoint"
    if list(folder.glob("*mp_rank_01_model_states.pt")):
        raise UnreadableCheckpoint(
            f"{folder} holds a model that DeepSpeed has split among ranks. Join its parts first."
        )
    return min(folder.glob("*mp_rank_00_model_states.pt"), default=None)


def is_deepspeed_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and WEIGHTS_KEY in content and any(mark in content for mark in _MARKS)


def refuse_placeholders(path: Path, content: Any, tensors: dict[str, StoredTensor]) -> None:
    """Raise if the tensors are the empty placeholders that ZeRO-3 leaves for sharded parameters."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    is_zero_3 = path.name.startswith("zero_pp_rank_") or is_deepspeed_checkpoint(content)
    if empty and (is_zero_3 or len(empty) == len(tensors)):
        raise UnreadableCheckpoint(
            f"{path} holds no values for {empty[0]}: DeepSpeed's ZeRO-3 has divided the weights among other files. "
            + _REMEDY
        )
