"""Tracks state that code keeps in attributes, such as a counter, a running mean or a temperature set in a hook.

Lightning leaves it out of checkpoints, and the hook that set it does not run again on a resume. So whatever has changed
since training started is saved and restored: in modules, callbacks, their helpers, classes and globals.
"""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from stagewise import secret_values
from stagewise.checkpoints.stage_entry import SavedAttribute, SavedAttributes
from stagewise.errors import StagewiseError
from stagewise.user_state.generators import iterators_in, position_of
from stagewise.user_state.owners import (
    OPTIMIZER,
    Search,
    attributes_of,
    is_data,
    is_private_to_library,
    is_shared,
    label_of,
    set_attribute,
)
from stagewise.user_state.plain_values import PlainValues, Stamp, holds_module
from stagewise.user_state.user_code import package_of

_MAX_ITEMS = 1 << 20
_MAX_ITEMS_IN_DATA = 1 << 16
_REQUIRES_GRAD = ".requires_grad"  # appended to a parameter's name, to save that flag like an attribute
_ABSENT = Stamp("absent", can_be_saved=True)


def is_mode(name: str) -> bool:
    return name == "training"


def is_requires_grad(name: str) -> bool:
    return name.endswith(_REQUIRES_GRAD)


def added_submodules(*saved: SavedAttributes) -> tuple[str, ...]:
    """Return the state dict prefixes of the submodules that hooks have added."""
    return tuple(
        f"{path}.{name}.".lstrip(".")
        for attributes in saved
        for path, entries in attributes.items()
        for name, entry in entries.items()
        if holds_module(entry["value"])
    )


class AttributeTracker:
    """Finds the attributes of a model or its data that have changed since construction, and restores saved ones."""

    def __init__(
        self,
        parts: Mapping[str, nn.Module],
        others: Mapping[str, Any],
        max_items: int,
        is_saved_elsewhere: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        self.is_saved_elsewhere = is_saved_elsewhere
        self.parts = parts  # by path, the modules of the model
        self.others = others  # by path, the objects outside the model
        self.owners = {**parts, **others}
        self.values = PlainValues(self.owners, max_items)
        self.objects_at_start = {path: self._attributes(path, owner) for path, owner in self.owners.items()}
        self.stamps_at_start = {
            path: {name: self.values.stamp(value) for name, value in found.items()}
            for path, found in self.objects_at_start.items()
        }
        # An optimizer is built from the restored weights, so a resume does not recreate its initial attributes.
        self.stamps_at_start.update({path: {} for path in self.owners if path.startswith(OPTIMIZER)})
        self.unsaved: list[str] = []  # changed attributes that could not be saved or restored

    @classmethod
    def of_model(
        cls,
        model: nn.Module,
        helpers: Mapping[str, Any] | None = None,
        is_saved_elsewhere: Callable[[Any], bool] = lambda value: False,
    ) -> Self:
        """Track a model, and the callbacks and optimizers in `helpers`."""
        parts = dict(model.named_modules())
        owners = Search().owners({**parts, **(helpers or {})})
        return cls(
            parts, {path: owner for path, owner in owners.items() if path not in parts}, _MAX_ITEMS, is_saved_elsewhere
        )

    @classmethod
    def of_data(cls, roots: Mapping[str, Any], model: nn.Module) -> Self:
        """Track datasets and similar objects, but not the model, which one of them may refer to."""
        of_model = set(map(id, model.modules()))
        search = Search(in_data=True, leave_out=lambda value: id(value) in of_model)
        followed = {path: root for path, root in roots.items() if search.follows(root)}
        return cls({}, search.owners(followed), _MAX_ITEMS_IN_DATA)

    def _attributes(self, path: str, owner: Any) -> dict[str, Any]:
        found = {
            name: value
            for name, value in attributes_of(owner).items()
            if not (is_private_to_library(owner, name, value) or self.is_saved_elsewhere(value))
            and not (isinstance(owner, torch.optim.Optimizer) and isinstance(value, torch.optim.Optimizer))
            and not (isinstance(value, str) and secret_values.is_secret_name(name) and is_shared(path))
        }
        if not isinstance(owner, nn.Module):
            return found
        if path in self.others:  # no state dict holds its tensors
            tensors = {**owner._buffers, **owner._parameters}
            return {**found, **{name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}}
        found.update({name: owner._buffers.get(name) for name in owner._non_persistent_buffers_set})
        found.update({name: part for name, part in owner._modules.items() if id(part) not in self.values.paths})
        for name, parameter in owner.named_parameters(recurse=False):
            found[name + _REQUIRES_GRAD] = parameter.requires_grad
        return {name: value for name, value in found.items() if not self._wraps_known_parts(value)}

    def _wraps_known_parts(self, value: Any) -> bool:
        """Whether the value is a new wrapper of the model's modules, as from `torch.compile` or a parametrization."""
        if not isinstance(value, nn.Module) or id(value) in self.values.paths:
            return False
        return any(id(part) in self.values.paths for part in value.modules())

    def changes(self, *, except_for: Collection[tuple[str, str]] = ()) -> SavedAttributes:
        """Return the attributes that have changed, except the (owner's path, name) pairs in `except_for`."""
        saved = {}
        for path, owner in self.owners.items():
            before = self.stamps_at_start[path]
            now = {
                name: value for name, value in self._attributes(path, owner).items() if (path, name) not in except_for
            }
            stamps = {name: self.values.stamp(value) for name, value in now.items()}
            changed = [name for name in now if stamps[name] != before.get(name, _ABSENT)]
            # The loader methods make their datasets and loaders again.
            lost = [name for name in changed if not stamps[name].can_be_saved and not is_data(now[name])]
            for name in lost:
                self._note_unsaved(path, name)
            if lost:  # a flag such as "the cache is built" must not be restored without the cache
                changed = [
                    name for name in changed if type(now[name]) is not bool or is_mode(name) or is_requires_grad(name)
                ]
            if entries := {name: self._entry(path, name, now[name]) for name in changed if stamps[name].can_be_saved}:
                saved[path] = entries
        return saved

    def iterators(self) -> dict[str, str]:
        """Return the positions of the iterators in attributes, except files, keyed by their names in messages."""
        found: dict[str, str] = {}
        for path, owner in self.owners.items():
            for name, value in self._attributes(path, owner).items():
                for iterator in iterators_in(value, with_files=False):
                    label = f"{label_of(path, owner)}.{name}"
                    found[label] = found.get(label, "") + str(position_of(iterator))
        return found

    def _entry(self, path: str, name: str, value: Any) -> SavedAttribute:
        packed, is_on_device = self.values.packed_with_devices(value)
        return {
            "value": packed,
            "at_start": self._stored_stamp(path, name),
            "on_device": is_on_device,
            "in_place": value is self.objects_at_start[path].get(name),
        }

    def _stored_stamp(self, path: str, name: str) -> str | None:
        stamp = self.stamps_at_start[path].get(name, _ABSENT)
        return stamp.text if stamp.can_be_saved else None

    def restore(
        self, saved: SavedAttributes, device: torch.device, *, other_model: bool = False, from_cpu: bool = False
    ) -> None:
        """Restore saved attributes. With `other_model`, skip those whose initial value has changed.

        `from_cpu` means that the model was saved on the CPU, so the saved tensors do not show where they belong.
        """
        self.values.from_cpu = from_cpu
        own_paths = {_plain(path): path for path in self.owners}  # for a compiled module, the inner path wins
        for saved_path, entries in saved.items():
            if (path := own_paths.get(_plain(saved_path))) is None:
                continue
            owner = self.owners[path]
            current = self._attributes(path, owner)
            for name, entry in entries.items():
                is_other = other_model and entry["at_start"] != self._stored_stamp(path, name)
                if is_other or (name not in current and is_private_to_library(owner, name, entry["value"])):
                    continue
                now = current.get(name)
                try:
                    value = self.values.unpacked(
                        entry["value"], device if entry["on_device"] or from_cpu else "cpu", now
                    )
                except StagewiseError:
                    self._note_unsaved(path, name)
                    continue
                is_parameter = isinstance(owner, nn.Module) and name in owner._parameters
                if not ((entry.get("in_place") or is_parameter) and _fill(now, value)):
                    _assign(owner, name, value)

    def _note_unsaved(self, path: str, name: str) -> None:
        if (label := f"{label_of(path, self.owners[path])}.{name}") not in self.unsaved:
            self.unsaved.append(label)


def _plain(path: str) -> str:
    return path.replace("._orig_mod", "")


def _fill(current: Any, value: Any) -> bool:
    """Copy the value into `current` in place, as others may share that object. Return False if it does not fit."""
    if type(current) is not type(value):
        return False
    if current is value:
        return True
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
    elif package_of(type(owner)) == "transformers" and isinstance(value, str) and hasattr(type(owner), f"set_{name}"):
        getattr(owner, f"set_{name}")(value)  # which may replace submodules, as BigBird's set_attention_type does
    elif isinstance(owner, nn.Module) and name != "hparams":
        is_reference = isinstance(value, nn.Module) and name in vars(owner) and vars(owner)[name] is not None
        (set_attribute if is_reference else setattr)(owner, name, value)
    else:
        set_attribute(owner, name, value)
