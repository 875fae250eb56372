"""State that modules keep outside their state dict, such as a counter or a temperature set in a hook.

Lightning leaves it out of checkpoints, and the hook that set it does not run again on a resume. So whatever
has changed since training started is saved and put back.
"""

import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from stagewise.checkpoints.weights import weights_digest

log = logging.getLogger(__name__)

MAX_ELEMENTS = 1 << 20
_SET_BY_LIGHTNING = {"log", "log_dict", "_hparams", "_hparams_initial", "forward", "training_step", "validation_step"}
_FRAMEWORK = set(vars(LightningModule())) - {"training"} | _SET_BY_LIGHTNING | {"_schedule_of"}
_ABSENT = "absent"


class _Unsaveable(Exception):
    pass


def _leaves(value: Any, budget: list[int]) -> Iterator[Any]:
    budget[0] -= value.numel() if type(value) is torch.Tensor else value.size if type(value) is np.ndarray else 1
    if budget[0] < 0:
        raise _Unsaveable
    if type(value) in (list, tuple, dict):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item, budget)
    elif type(value) in (type(None), bool, int, float, str, torch.Tensor) or isinstance(value, np.number):
        yield value
    elif type(value) is np.ndarray and value.dtype.kind in "biuf":
        yield value.tobytes()
    else:
        raise _Unsaveable


def _stamp(value: Any) -> str | int:
    """Text that is equal for equal values; the object's identity for what cannot be saved."""
    try:
        leaves = list(_leaves(value, [MAX_ELEMENTS]))
    except _Unsaveable:
        return id(value)
    parts = [weights_digest({"": leaf}) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _attributes(module: nn.Module) -> dict[str, Any]:
    found = {name: value for name, value in vars(module).items() if name not in _FRAMEWORK}
    found.update({name: module._buffers.get(name) for name in module._non_persistent_buffers_set})
    found.update({f"{name}.requires_grad": p.requires_grad for name, p in module.named_parameters(recurse=False)})
    return found


def _detached(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_detached(item) for item in value)
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


class Attributes:
    def __init__(self, root: LightningModule) -> None:
        self.root = root
        self.at_start = {
            path: {name: _stamp(value) for name, value in _attributes(module).items()}
            for path, module in root.named_modules()
        }
        self.reported: set[str] = set()

    def changes(self) -> dict[str, dict[str, Any]]:
        saved = {}
        for path, module in self.root.named_modules():
            before, now = self.at_start.get(path, {}), _attributes(module)
            stamps = {name: _stamp(value) for name, value in now.items()}
            changed = [name for name in now if stamps[name] != before.get(name, _ABSENT)]
            # All or nothing: a flag that says "the cache is built" must not come back without the cache.
            if lost := [name for name in changed if isinstance(stamps[name], int)]:
                self._report(f"{type(module).__name__}.{lost[0]}")
                changed = [name for name in changed if name == "training" or name.endswith(".requires_grad")]
            if changed:
                saved[path] = {name: _entry(now[name], before.get(name, _ABSENT)) for name in changed}
        return saved

    def restore(self, saved: dict[str, dict[str, Any]], *, other_model: bool) -> None:
        """In a model with other arguments, a value that those arguments changed stays as they set it."""
        modules = dict(self.root.named_modules())
        for path, entries in saved.items():
            for name, entry in entries.items() if path in modules else ():
                if other_model and entry["at_start"] != _portable(self.at_start[path].get(name, _ABSENT)):
                    continue
                value = _detached(entry["value"])
                owner, _, attribute = name.rpartition(".")
                holder = getattr(modules[path], owner, None) if owner else modules[path]
                if holder is not None:
                    setattr(
                        holder,
                        attribute,
                        move_data_to_device(value, self.root.device) if entry["on_device"] else value,
                    )

    def _report(self, name: str) -> None:
        if name not in self.reported:
            self.reported.add(name)
            log.warning(
                "%s changes during training, but is too large or no plain value, so checkpoints hold none of that "
                "module's attributes. If training depends on them, save them in on_save_checkpoint.",
                name,
            )


def _portable(stamp: str | int) -> str | None:
    return stamp if isinstance(stamp, str) else None


def _entry(value: Any, at_start: str | int) -> dict[str, Any]:
    on_device = any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in _leaves(value, [MAX_ELEMENTS]))
    return {"value": _detached(value), "at_start": _portable(at_start), "on_device": on_device}
