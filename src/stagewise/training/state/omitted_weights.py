"""Weights that a module omits from its checkpoints, such as a frozen body under a head.

The module relies on its constructor to recreate them. That fails for weights that `init`, an earlier stage or training
has set, so a checkpoint stores these next to the state dict. For the others it stores a few values, to verify them.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stagewise.checkpoints.stage_entry import SavedLeftOut, StageEntry
from stagewise.errors import StagewiseError, some_of
from stagewise.training.parallel.sharded_tensors import whole
from stagewise.weights.loading.key_forms import is_half_of
from stagewise.weights.loading.matching import storage_identity

log = logging.getLogger(__name__)

_COMPARED, _STORED = 1024, 16


def _sample(tensor: Tensor, count: int) -> Tensor:
    """Return up to `count` evenly spaced values of a tensor, or none if it has no readable floats."""
    if is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
        return torch.empty(0)
    flat = whole(tensor).detach().reshape(-1)
    return flat[:: len(flat) // count + 1].to("cpu", torch.float32, copy=True)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that PyTorch would put into a state dict, ignoring any override of `state_dict`."""
    found: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, buffer in owner.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in owner._non_persistent_buffers_set:  # noqa: SLF001
                found[name] = buffer
    return found


class OmittedWeights:
    """Knows which of a module's weights are still as its constructor made them."""

    def __init__(self, module: nn.Module) -> None:
        """Call this before anything is loaded into the module."""
        self.module = module
        self.as_built = {name: _sample(parameter, _COMPARED) for name, parameter in module.named_parameters()}
        self.changed: set[str] = set()

    def restore(self, state_dict: dict[str, Any], entry: StageEntry) -> None:
        add_kept_values(state_dict, entry)
        if entry.left_out:
            self.changed.update(entry.left_out["values"])

    def dump(self, saved: Mapping[str, Any]) -> SavedLeftOut:
        """Return what a checkpoint needs in addition to its state dict, `saved`."""
        under_any_name = {storage_identity(value) for value in saved.values() if isinstance(value, Tensor)}
        absent = {
            name: tensor
            for name, tensor in _tensors(self.module).items()
            if name not in saved and storage_identity(tensor) not in under_any_name and not is_lazy(tensor)
        }
        self.changed.update(name for name, tensor in absent.items() if not self._is_as_built(name, tensor))
        values = {name: tensor.detach() for name, tensor in absent.items() if name in self.changed}
        in_state_dict = self.module.state_dict(keep_vars=True) if values else {}
        return {
            "values": values,
            "exported": [name for name in values if name in in_state_dict and not is_half_of(name, saved)],
            "as_built": {name: _sample(tensor, _STORED) for name, tensor in absent.items() if name not in values},
        }

    def _is_as_built(self, name: str, tensor: Tensor) -> bool:
        is_frozen = name in self.as_built and not tensor.requires_grad
        return is_frozen and torch.equal(self.as_built[name], _sample(tensor, _COMPARED))


def add_kept_values(state_dict: dict[str, Any], entry: StageEntry) -> None:
    """Add the stored weights to the state dict. Call it after `on_load_checkpoint`, which may fill in fresh values."""
    if entry.left_out:
        state_dict.update(entry.left_out["values"])


def refuse_changed_constructor(model: nn.Module, entry: StageEntry) -> None:
    """Raise if the constructor now gives the omitted weights different values."""
    tensors = {entry.model_prefix + name: tensor for name, tensor in model.named_parameters()}
    known = entry.left_out["as_built"] if entry.left_out else {}
    samples = {name: _sample(tensors[name], _STORED) for name in known if name in tensors}
    if other := [
        name
        for name, sample in samples.items()
        if sample.shape != known[name].shape or not torch.allclose(sample, known[name], rtol=0.02, atol=1e-6)
    ]:
        raise StagewiseError(
            f"The checkpoint leaves out {some_of(other, 4)}, which the model now builds with different values than in "
            "training. Build it with the same seed and files, or let the module save these weights."
        )
