"""State that code keeps in attributes, such as a counter, a running mean or a temperature set in a hook.

Lightning leaves it out of checkpoints, and the hook that set it does not run again on a resume. So whatever
has changed since training started is saved and put back: in modules, and in the helper objects that they hold.
"""

import collections
import dataclasses
import enum
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from omegaconf import DictConfig
from torch import nn
from torch.utils import data

from stagewise.checkpoints.stage_entry import SavedAttribute, SavedAttributes
from stagewise.errors import StagewiseError
from stagewise.nested import children
from stagewise.training.lightning.internals import FRAMEWORK_ATTRIBUTES, HPARAMS_ATTRIBUTE
from stagewise.training.model.plain_values import PlainValues, Stamp, fields_of
from stagewise.training.parallel.mutable_state import LIBRARIES

log = logging.getLogger(__name__)

_MAX_ITEMS = 1 << 20
_MAX_ITEMS_IN_DATA = 1 << 16
_MAX_HELPERS = 256
_MAX_DEPTH = 5
_MAX_MEMBERS = 64
_REQUIRES_GRAD = ".requires_grad"  # follows a parameter's name, to save that flag like an attribute
# Their objects are saved in another way, or hold no state of the experiment.
_INFRASTRUCTURE = {
    *("builtins", "functools", "logging", "threading", "multiprocessing", "concurrent", "queue", "_io", "pathlib"),
    *("random", *LIBRARIES),
}
_DATA = (data.Dataset, data.DataLoader, data.Sampler, LightningDataModule)
_ABSENT = Stamp("absent", can_be_saved=True)


def is_mode(name: str) -> bool:
    return name == "training"


def is_requires_grad(name: str) -> bool:
    return name.endswith(_REQUIRES_GRAD)


def _is_frameworks(name: str) -> bool:
    return name in FRAMEWORK_ATTRIBUTES or name.startswith("__composable_api")  # the second is FSDP's


def attributes_of(owner: Any) -> dict[str, Any]:
    """An object's attributes by name, without those that PyTorch or Lightning has set."""
    if isinstance(owner, DictConfig):
        return {str(name): value for name, value in owner.items_ex(resolve=False)}
    if isinstance(owner, AttributeDict):
        return dict(owner)
    if not isinstance(owner, nn.Module | LightningDataModule):
        return fields_of(owner)
    found = {name: value for name, value in vars(owner).items() if not _is_frameworks(name)}
    if isinstance(owner, LightningModule | LightningDataModule):
        found["hparams"] = owner.hparams
    return found


def _is_helper(value: Any, *, in_data: bool) -> bool:
    """Whether the object's own attributes are followed."""
    if isinstance(value, nn.Module | DictConfig | AttributeDict):
        return True
    if isinstance(value, _DATA):
        return in_data
    if isinstance(value, type | enum.Enum | Callback | torch.optim.Optimizer | torch.Tensor | np.ndarray | dict | list):
        return False
    if type(value).__module__.partition(".")[0] in _INFRASTRUCTURE:
        return False
    if not (hasattr(value, "__dict__") or dataclasses.is_dataclass(value)):
        return False
    is_scheduler = isinstance(fields_of(value).get("optimizer"), torch.optim.Optimizer)
    return not is_scheduler


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value, and what it holds if it is a short list or dict."""
    yield name, value
    if type(value) in (list, tuple, dict) and len(value) <= _MAX_MEMBERS:
        for key, item in children(value):
            yield f"{name}/{key}", item


def _helpers(roots: Mapping[str, Any], excluded: Collection[Any], *, in_data: bool) -> dict[str, Any]:
    """By path, the objects that the roots hold, the nearest first."""
    found: dict[str, Any] = {}
    seen = {*map(id, roots.values()), *map(id, excluded)}
    waiting = collections.deque((path, owner, 0) for path, owner in roots.items())
    while waiting and len(found) < _MAX_HELPERS:
        path, owner, depth = waiting.popleft()
        held = dict(attributes_of(owner))
        if isinstance(owner, nn.Module):
            held.update(owner._modules)  # noqa: SLF001
        for name, value in (member for pair in held.items() for member in _members(*pair)):
            if id(value) not in seen and _is_helper(value, in_data=in_data):
                seen.add(id(value))
                found[f"{path}/{name}"] = value
                if depth < _MAX_DEPTH:
                    waiting.append((f"{path}/{name}", value, depth + 1))
    return found


class AttributeTracker:
    """Tells which attributes of a model or of its data have changed since this object was made, and puts them back."""

    def __init__(self, model: nn.Module | None, roots: Mapping[str, Any], helpers: Mapping[str, Any]) -> None:
        self.model = model
        self.others = {**roots, **helpers}  # by path, the objects that are no part of the model
        self.values = PlainValues(self.owners(), _MAX_ITEMS if model else _MAX_ITEMS_IN_DATA)
        self.objects_at_start = {path: dict(self._attributes(path, owner)) for path, owner in self.owners().items()}
        self.stamps_at_start = {
            path: {name: self.values.stamp(value) for name, value in found.items()}
            for path, found in self.objects_at_start.items()
        }
        self.unsaved: list[str] = []  # what has changed, and could not be saved

    @classmethod
    def of_model(cls, model: nn.Module) -> "AttributeTracker":
        return cls(model, {}, _helpers(dict(model.named_modules()), (), in_data=False))

    @classmethod
    def of_data(cls, roots: Mapping[str, Any], model: nn.Module) -> "AttributeTracker":
        """Track datasets and the like. One may hold the model, whose state is not the dataset's."""
        followed = {path: root for path, root in roots.items() if _is_helper(root, in_data=True)}
        return cls(None, followed, _helpers(followed, list(model.modules()), in_data=True))

    def owners(self) -> dict[str, Any]:
        """All objects that are tracked, by path."""
        modules = dict(self.model.named_modules()) if self.model else {}
        return {**modules, **self.others}

    def _attributes(self, path: str, owner: Any) -> dict[str, Any]:
        found = attributes_of(owner)
        if not isinstance(owner, nn.Module):
            return found
        if path in self.others:  # no state dict holds its tensors
            tensors = {**owner._buffers, **owner._parameters}  # noqa: SLF001
            return {**found, **{name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}}
        found.update({name: owner._buffers.get(name) for name in owner._non_persistent_buffers_set})  # noqa: SLF001
        for name, parameter in owner.named_parameters(recurse=False):
            found[name + _REQUIRES_GRAD] = parameter.requires_grad
        return found

    def changes(self, *, except_for: Collection[tuple[str, str]] = (), warns: bool = True) -> SavedAttributes:
        """The attributes that have changed, but for those in `except_for`, each by its owner's path and its name."""
        saved = {}
        for path, owner in self.owners().items():
            before = self.stamps_at_start.get(path, {})
            now = {
                name: value for name, value in self._attributes(path, owner).items() if (path, name) not in except_for
            }
            stamps = {name: self.values.stamp(value) for name, value in now.items()}
            changed = [name for name in now if stamps[name] != before.get(name, _ABSENT)]
            # The loader methods make their datasets and loaders again.
            changed = [name for name in changed if stamps[name].can_be_saved or not isinstance(now[name], _DATA)]
            lost = [name for name in changed if not stamps[name].can_be_saved]
            if lost and warns:
                # All or nothing: a flag that says "the cache is built" must not come back without the cache.
                self._report(f"{type(owner).__name__}.{lost[0]}")
                changed = [name for name in changed if is_mode(name) or is_requires_grad(name)]
            if entries := {name: self._entry(path, name, now[name]) for name in changed if name not in lost}:
                saved[path] = entries
        return saved

    def _entry(self, path: str, name: str, value: Any) -> SavedAttribute:
        return {
            "value": self.values.packed(value),
            "at_start": self._stored_stamp(path, name),
            "on_device": self.values.is_on_device(value),
            "in_place": value is self.objects_at_start.get(path, {}).get(name),
        }

    def _stored_stamp(self, path: str, name: str) -> str | None:
        stamp = self.stamps_at_start.get(path, {}).get(name, _ABSENT)
        return stamp.text if stamp.can_be_saved else None

    def restore(
        self, saved: SavedAttributes, device: torch.device, *, other_model: bool = False, from_cpu: bool = False
    ) -> None:
        """Put saved attributes back. One that the model's new arguments have changed stays as they set it.

        `from_cpu` says that the model ran on the CPU, so that its tensors do not tell where they belong.
        """
        owners = self.owners()
        for path in saved.keys() & owners.keys():
            current = self._attributes(path, owners[path])
            for name, entry in saved[path].items():
                if other_model and entry["at_start"] != self._stored_stamp(path, name):
                    continue
                now = current.get(name)
                is_on_device = entry["on_device"]
                if from_cpu:
                    is_on_device = not (isinstance(now, torch.Tensor) and now.is_cpu)
                try:
                    value = self.values.unpacked(entry["value"], device if is_on_device else "cpu", now)
                except StagewiseError as error:
                    log.warning("%s.%s cannot be brought back: %s.", type(owners[path]).__name__, name, error)
                    continue
                is_parameter = name in getattr(owners[path], "_parameters", ())
                if not ((entry.get("in_place") or is_parameter) and _fill(now, value)):
                    _assign(owners[path], name, value)

    def _report(self, name: str) -> None:
        if name not in self.unsaved:
            self.unsaved.append(name)
            log.warning(
                "%s changes during training, but is too large or no plain value, so checkpoints hold none of that "
                "object's attributes. If training depends on them, save them in on_save_checkpoint.",
                name,
            )


def _fill(current: Any, value: Any) -> bool:
    """Give the value to the object that is there, which others may share. False if it cannot take it."""
    if type(current) is not type(value):
        return False
    if isinstance(current, torch.Tensor | np.ndarray):
        if current.shape != value.shape:
            return False
        with torch.no_grad():
            current[...] = value
    elif isinstance(current, list | collections.deque):
        current.clear()
        current.extend(value)
    elif isinstance(current, dict | set):
        current.clear()
        current.update(value)
    else:
        return False
    return True


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, nn.Module) and is_requires_grad(name):
        if (parameter := getattr(owner, name.partition(".")[0], None)) is not None:
            parameter.requires_grad = value
    elif isinstance(owner, nn.Module) and not isinstance(value, nn.Module):
        setattr(owner, HPARAMS_ATTRIBUTE if name == "hparams" else name, value)
    elif isinstance(owner, DictConfig | AttributeDict):
        owner[name] = value
    else:
        object.__setattr__(owner, name, value)
