"""Finds the key that holds the weights in a checkpoint, and extracts them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stagewise.checkpoints.stage_entry import EMA_KEY, ENTRY_KEY, MERGED_KEY, has_unmerged_adapter
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.formats import deepspeed, extra_state
from stagewise.weights.formats.detection import CheckpointFile

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model")
UNMERGED = {"adapter": "unmerged"}
"""The metadata that marks a file converted from a checkpoint with an unmerged adapter."""
_WRAPPERS = ("module", "_orig_mod")
_TRAINING_STATE = ("optim", "sched", "scaler", "callback", "loops", "rng", "random")


@dataclass(frozen=True)
class Weights:
    """One set of weights in a checkpoint."""

    tensors: dict[str, StoredTensor]
    key: str  # the checkpoint key that holds them; empty for a bare state dict
    skipped: list[str]  # entries that are not tensors
    extra_states: dict[str, Any]
    outside: list[str]  # the names of the checkpoint's entries outside `key`


def raw_entry(checkpoint: CheckpointFile) -> dict[str, Any]:
    """The checkpoint's `stagewise` entry, unchecked. Empty unless a stage has written the checkpoint."""
    section = checkpoint.content.get(ENTRY_KEY) if isinstance(checkpoint.content, dict) else None
    return section if isinstance(section, dict) and isinstance(section.get("model_prefix"), str) else {}


def parts_in(checkpoint: CheckpointFile, field: str) -> dict[str, Any]:
    """Return the `stagewise` entry's `pretrained` or `adapters`, keyed by module path without wrappers."""
    return {plain_name(f"{path}.").strip("."): part for path, part in (raw_entry(checkpoint).get(field) or {}).items()}


def is_unmerged(checkpoint: CheckpointFile) -> bool:
    """Whether a stage wrote the checkpoint with an unmerged adapter, so that a plain model would get only the base."""
    if raw_entry(checkpoint):
        return has_unmerged_adapter(checkpoint.content)
    return UNMERGED.items() <= checkpoint.metadata.items()


def _flattened(content: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the entries by dotted name. A dict that holds no tensor is one entry."""
    if not isinstance(content, dict):
        return
    for key, value in content.items():
        name = f"{prefix}{key}" if isinstance(key, str | int) else f"{prefix}?"
        if isinstance(value, dict) and _holds_tensors(value):
            yield from _flattened(value, f"{name}.")
        else:
            yield name, value


def _holds_tensors(content: Any) -> bool:
    return isinstance(content, dict) and any(
        isinstance(value, StoredTensor) or _holds_tensors(value) for value in content.values()
    )


def candidates(checkpoint: CheckpointFile) -> list[str]:
    """The entries that might be a model's weights."""
    if not isinstance(checkpoint.content, dict):
        return []
    return [key for key, value in checkpoint.content.items() if _may_name_weights(key) and _holds_tensors(value)]


def _may_name_weights(key: Any) -> bool:
    return isinstance(key, str) and key != ENTRY_KEY and not any(word in key.lower() for word in _TRAINING_STATE)


def _default_key(checkpoint: CheckpointFile) -> str:
    """Choose the key that holds the weights, if the user has named none."""
    if entry := raw_entry(checkpoint):
        if MERGED_KEY in checkpoint.content and entry["config"].get("adapter"):  # `model` alone has no adapter
            return MERGED_KEY
        return EMA_KEY if entry.get("exports_ema") else "state_dict"
    if not _holds_tensors(checkpoint.content):
        raise StagewiseError(f"{checkpoint.path} holds no named tensors.")
    if deepspeed.is_deepspeed_checkpoint(checkpoint.content):
        return deepspeed.WEIGHTS_KEY
    found = candidates(checkpoint)
    found = [key for key in found if key in _USUAL_KEYS] or found
    is_bare = any(isinstance(value, StoredTensor) for value in checkpoint.content.values())
    if checkpoint.is_module or not found or (is_bare and found[0] not in _USUAL_KEYS):
        return ""
    if len(found) > 1:
        raise StagewiseError(
            f"{checkpoint.path} holds several sets of weights: {', '.join(found)}. "
            f"Choose one with `key: {found[0]}` in the config, or --key."
        )
    return found[0]


def weights_in(checkpoint: CheckpointFile, key: str | None = None) -> Weights:
    """Return the weights under `key`, a dotted path. "" means the whole file, and None chooses a key."""
    key = _default_key(checkpoint) if key is None else key
    prefix = f"{key}." if key else ""
    if key == "state_dict":
        prefix += raw_entry(checkpoint).get("model_prefix", "")
    flat = dict(_flattened(checkpoint.content))
    left_out = raw_entry(checkpoint).get("left_out")
    if key == "state_dict" and left_out:
        flat.update({f"state_dict.{name}": left_out["values"][name] for name in left_out["exported"]})
    entries = _under(prefix, flat)
    states = dict(extra_state.found_in(checkpoint.content))
    states = _under(prefix, {**states, **extra_state.from_safetensors(checkpoint.content, checkpoint.metadata)})
    tensors = {name: value for name, value in entries.items() if isinstance(value, StoredTensor)}
    if not tensors:
        found = candidates(checkpoint)
        hint = did_you_mean(key, found) or (f" These do: {some_of(found)}." if found else "")
        raise StagewiseError(f'{checkpoint.path} holds no tensors under "{key}".{hint}')
    deepspeed.refuse_placeholders(checkpoint.path, checkpoint.content, tensors)
    within_states = tuple(f"{name}." for name in states)
    skipped = [name for name in entries if name not in tensors and not f"{name}.".startswith(within_states)]
    if not (raw_entry(checkpoint) or "fingerprint" in checkpoint.metadata):  # a stage's keys are already the model's
        tensors = {plain: tensors[name] for plain, name in unwrapped(tensors).items()}
        states = {plain: states[name] for plain, name in unwrapped(states).items()}
    return Weights(tensors, key, skipped, states, [name for name in flat if not name.startswith(prefix)])


def _under(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}


def unwrapped(keys: Iterable[str]) -> dict[str, str]:
    """Map each key, stripped of DDP and compile wrappers, to the original. Keys that would clash are not stripped."""
    plain = {key: without_wrappers(key) for key in keys}
    counts = Counter(plain.values())
    return {name if counts[name] == 1 else key: key for key, name in plain.items()}


def uncompiled(key: str) -> str:
    return key.replace("_orig_mod.", "")


def plain_name(key: str) -> str:
    """Strip what `torch.compile` and a PeftModel add to a stage's key."""
    return uncompiled(key).replace("base_model.model.", "")


def without_wrappers(key: str) -> str:
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])
