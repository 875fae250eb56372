"""Loads a source into a model. Everything is matched and read before any weight is changed."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from stagewise.checkpoints.codec import decode
from stagewise.checkpoints.stage_entry import MERGED_KEY
from stagewise.config.schema.settings import Init
from stagewise.errors import StagewiseError, did_you_mean, errors_about, some_of
from stagewise.tensor_files.reading import LazyTensor, read_all, read_tensor
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.formats import extra_state
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import (
    Weights,
    is_unmerged,
    raw_entry,
    unwrapped,
    weights_in,
    without_wrappers,
)
from stagewise.weights.loading import adapter_folders, adapter_layers, quantized
from stagewise.weights.loading.float_types import narrow_weights
from stagewise.weights.loading.key_forms import older_names
from stagewise.weights.loading.matching import best_prefixes, matching_keys, renamed, storage_identity, unmatched
from stagewise.weights.sources.fetching import open_source

Reader = Callable[[StoredTensor], torch.Tensor]


@dataclass
class LoadReport:
    """What a load did with each key. Keys are named as in the model, unless only the source has them."""

    source: str
    envelope: str  # the key that holds the weights
    source_prefix: str
    target_prefix: str
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    other_shape: dict[str, str] = field(default_factory=dict)
    cast: dict[str, str] = field(default_factory=dict)
    tied: list[str] = field(default_factory=list)  # loaded through another of their names
    skipped: list[str] = field(default_factory=list)  # entries that are not tensors

    def lines(self) -> Iterator[str]:
        moved = ""
        if self.source_prefix != self.target_prefix:
            moved = f', "{self.source_prefix}" as "{self.target_prefix}"'
        yield f"Loaded {len(self.loaded)} tensors from {self.source}{moved}."
        for name in ("missing", "unexpected", "ignored", "other_shape", "cast", "tied", "skipped"):
            if keys := getattr(self, name):
                yield f"  {name.replace('_', ' ')} ({len(keys)}): {some_of(keys, 4)}"


def read_weights(source: str | os.PathLike[str], key: str | None = None) -> dict[str, torch.Tensor]:
    """Return a source's tensors by name."""
    stored = weights_in(open_source(source), key).tensors
    read = {tensor: read_tensor(tensor) for tensor in set(stored.values())}
    return {name: read[tensor] for name, tensor in stored.items()}


def load_weights(model: nn.Module, source: str | os.PathLike[str], **options: Any) -> LoadReport:
    """Load a source into the model. `options` are the keys of an entry of `init`."""
    init = Init.model_validate({"from": str(source), **options})
    report = load_source(model, open_source(source), init, str(source))
    adapter_layers.keep_adapter_neutral(model, report.loaded)
    return report


def load_source(
    model: nn.Module, checkpoint: CheckpointFile, init: Init, where: str, *, piecewise: bool = False
) -> LoadReport:
    """Load a checkpoint, prefixing errors with `where`. `piecewise` reads tensors one at a time to save memory."""
    with errors_about(where):
        if config := adapter_folders.saved_config(checkpoint, init):
            loaded = adapter_folders.load_adapter(model, checkpoint, config, init.into)
            return LoadReport(init.source, "", "", "", loaded)
        if not init.names_keys:
            adapter_folders.refuse_unmerged_adapter(model, checkpoint)
    report, values = _prepare_load(model, checkpoint, init, where, LazyTensor if piecewise else read_tensor)
    model.load_state_dict(values, strict=False)
    return report


def _weights_for(model: nn.Module, checkpoint: CheckpointFile, init: Init) -> Weights:
    """A model without an adapter takes the merged weights of a stage that has one."""
    has_merged = raw_entry(checkpoint) and MERGED_KEY in checkpoint.content
    if has_merged and not init.names_keys and not adapter_layers.adapter_layers(model):
        return weights_in(checkpoint, MERGED_KEY)
    return weights_in(checkpoint, init.key)


def _prepare_load(
    model: nn.Module, checkpoint: CheckpointFile, init: Init, where: str, read: Reader
) -> tuple[LoadReport, dict[str, Any]]:
    weights = _weights_for(model, checkpoint, init)
    state = model.state_dict(keep_vars=True)
    model_tensors = {
        key: value for key, value in state.items() if torch.is_tensor(value) and not extra_state.is_within(key)
    }
    entries = {name: tensor for name, tensor in weights.tensors.items() if not extra_state.is_within(name)}
    entries.update(weights.extra_states)
    with errors_about(where):
        target = _names_within(model, model_tensors, init.into)
        names = renamed(list(entries), init.rename)
        is_plain = not (adapter_layers.has_adapter_layers(names) or is_unmerged(checkpoint))
        if adapter_layers.adapter_layers(model) and is_plain:
            target = _plain_names(model, target, init.into)
        source = {plain: entries[names[key]] for plain, key in unwrapped(names).items()}
        states = {name: source.pop(name) for name in list(source) if extra_state.is_within(name)}
        # weight_norm has two naming schemes. If source and target differ, use the older one for both.
        target = {older: target[name] for name, older in older_names(target, source).items()}
        source = {older: source[name] for name, older in older_names(source, target).items()}
        old, new = _prefixes(source, {name: model_tensors[key] for name, key in target.items()}, init.prefix)
        target_prefix = f"{init.into}.{new}" if init.into else new
        report = LoadReport(init.source, weights.key, old, target_prefix, skipped=weights.skipped)
        chosen = _choose_tensors(source, target, model_tensors, (old, new), init, report, weights.outside)
        chosen_states = _choose_states(states, list(filter(extra_state.is_within, state)), init, report)
        _refuse_unfilled(report, list(target.values()), state, init)
        return report, {
            **_read(chosen, model_tensors, read, casts=not narrow_weights(model)),
            **decode(read_all(chosen_states)),
        }


def _plain_names(model: nn.Module, target: Mapping[str, str], into: str) -> dict[str, str]:
    """Re-key `target` by the names that the model would have without adapters, to match a source that has none."""
    prefix, keys = adapter_layers.plain_path(model, into), set(target.values())
    return {
        without_wrappers(plain.removeprefix(f"{prefix}.")): key
        for plain, key in adapter_layers.plain_keys(model).items()
        if key in keys
    }


def _names_within(model: nn.Module, model_tensors: Mapping[str, torch.Tensor], into: str) -> dict[str, str]:
    """Map each name relative to `into` to the model's key."""
    prefix = without_wrappers(f"{into}.") if into else ""
    names = unwrapped(key for key in model_tensors if key.startswith(f"{into}.")) if into else {}
    names = names or unwrapped(model_tensors)
    if not (target := {name.removeprefix(prefix): key for name, key in names.items() if name.startswith(prefix)}):
        raise StagewiseError(
            f'has into: "{into}", which holds no weights.{did_you_mean(into, dict(model.named_modules()))}'
        )
    return target


def _shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return None if is_lazy(tensor) else tuple(tensor.shape)


def _prefixes(
    source: Mapping[str, StoredTensor], target: Mapping[str, torch.Tensor], given: str | None
) -> tuple[str, str]:
    """Return the prefix to strip from the source's names, and the prefix to add instead."""
    if given is not None:
        source_prefix = without_wrappers(f"{given.rstrip('.')}.") if given else ""
        return source_prefix, ""
    shapes = {key: tensor.shape for key, tensor in source.items()}
    by_shape = best_prefixes(shapes, {key: _shape(tensor) for key, tensor in target.items()})
    by_name = best_prefixes(shapes, dict.fromkeys(target)) if len(by_shape) != 1 else []
    # If few shapes match, the names still show which weights were meant, so the error can report their shapes.
    answers = by_name if len(by_name) == 1 and (not by_shape or by_name[0] in by_shape) else by_shape
    if len(answers) > 1:
        listed = some_of(f'"{old}" as "{new}"' for old, new in sorted(answers))
        raise StagewiseError(f"fits the model in {len(answers)} ways: {listed}. Choose with `prefix` and `into`.")
    return answers[0] if answers else ("", "")


def _choose_tensors(
    source: Mapping[str, StoredTensor],
    target: Mapping[str, str],
    model_tensors: Mapping[str, torch.Tensor],
    prefixes: tuple[str, str],
    init: Init,
    report: LoadReport,
    outside: list[str],
) -> dict[str, StoredTensor]:
    """Return the source's tensor for each model key that it fills, and record all other keys in the report."""
    old, new = prefixes
    chosen = {}
    as_floats = {}  # the tensors that the model would read as floats
    unused = []
    for name, tensor in source.items():
        key = target.get(new + name.removeprefix(old)) if name.startswith(old) else None
        if matching_keys([name, key or report.target_prefix + name.removeprefix(old)], init.ignore):
            report.ignored.append(key or name)
            unused.append(name)
            continue
        if key is not None and _is_wide_float(model_tensors[key]):
            as_floats[name] = tensor
        if key is None:
            report.unexpected.append(name)
            unused.append(name)
        elif _shape(model_tensors[key]) not in (None, tensor.shape):
            report.other_shape[key] = (
                f"{list(tensor.shape)} in the source, {list(model_tensors[key].shape)} in the model"
            )
        else:
            chosen[key] = tensor
            if (dtype := str(model_tensors[key].dtype).removeprefix("torch.")) != tensor.dtype:
                report.cast[key] = f"{tensor.dtype} to {dtype}"
    packed = quantized.packed_weights(source, report.unexpected)
    quantized.refuse_quantized({**as_floats, **packed}, [*unused, *report.skipped, *outside])
    if not chosen and not report.other_shape:
        raise StagewiseError(
            f"fills no weight: it holds {some_of(source, 3)}; the model has {some_of(target.values(), 3)}. "
            "Check the source, or give `prefix`, `into` or `rename`."
        )
    filled = {storage_identity(model_tensors[key]) for key in chosen}
    report.tied = [key for key in model_tensors if key not in chosen and storage_identity(model_tensors[key]) in filled]
    report.loaded = [*chosen, *report.tied]
    accounted = {*report.loaded, *report.ignored, *report.other_shape}
    absent = [key for key in target.values() if key not in accounted]
    report.ignored += matching_keys(absent, init.ignore)
    report.missing = [key for key in absent if not matching_keys([key], init.ignore)]
    return chosen


def _choose_states(source: Mapping[str, Any], keys: list[str], init: Init, report: LoadReport) -> dict[str, Any]:
    """Match extra states using the weights' prefixes. They can have any form, so shapes are not compared."""
    target = {
        name: key for name, key in unwrapped(keys).items() if name.startswith(without_wrappers(report.target_prefix))
    }
    chosen = {}
    for name, value in source.items():
        moved = without_wrappers(report.target_prefix) + name.removeprefix(report.source_prefix)
        key = target.pop(moved, None) if name.startswith(report.source_prefix) else None
        if matching_keys([name, moved], init.ignore):
            report.ignored.append(key or name)
        elif key is None:
            report.unexpected.append(name)
        else:
            chosen[key] = value
    report.loaded += chosen
    for key in target.values():
        if matching_keys([key], init.ignore):
            report.ignored.append(key)
        else:
            report.missing.append(key)
    return chosen


def _is_wide_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _refuse_unfilled(report: LoadReport, target: Sequence[str], state: Mapping[str, Any], init: Init) -> None:
    """Raise if the load leaves weights unfilled, unless `init` allows that."""
    shapes = some_of(f"{key} is {both}" for key, both in report.other_shape.items())
    if not report.loaded:
        raise StagewiseError(f"fills no weight, as all have a different shape: {shapes}.")
    # PyTorch's own strict load tolerates this counter being missing, as it is in old checkpoints.
    excused = set(matching_keys(report.missing, ["*num_batches_tracked"]))
    excused.update(key for key in report.missing if not torch.is_tensor(state[key]))  # few formats hold these
    loaded = set(report.loaded)
    for pattern in init.optional:
        excused.update(filter(extra_state.is_within, matching_keys(report.missing, [pattern])))
        if problem := unmatched(list(state), pattern):
            raise StagewiseError(f"has an optional pattern that {problem}")
        group = [key for key in matching_keys(target, [pattern]) if key not in report.ignored]
        absent = [key for key in group if key not in loaded and key not in excused]
        if absent and not loaded.isdisjoint(group):
            raise StagewiseError(f'holds only a part of the optional "{pattern}"; it lacks {some_of(absent)}.')
        excused.update(group)
    if init.strict and report.other_shape:
        raise StagewiseError(
            f"has weights of a different shape: {shapes}. Build the model with the source's sizes, "
            "or list these weights under ignore to leave them untrained."
        )
    if init.strict and (unfilled := [key for key in report.missing if key not in excused]):
        remedy = "To leave them untrained, list them under optional or ignore."
        if report.unexpected:
            unused = some_of(report.unexpected, 4)
            remedy = f"The source's unused keys are: {unused}. If those are the same weights, give a rename. {remedy}"
        raise StagewiseError(f"does not fill {some_of(unfilled)}. {remedy}")


def _read(
    chosen: Mapping[str, StoredTensor], model_tensors: Mapping[str, torch.Tensor], read: Reader, *, casts: bool
) -> dict[str, torch.Tensor]:
    """Read the tensors from their files. For keys that the model ties, only the first is returned.

    `casts` saves memory by casting to the model's dtype. It must be off if the model may still be cast to float32.
    """
    values: dict[str, torch.Tensor] = {}
    first: dict[Any, str] = {}
    for key, stored in chosen.items():
        twin, dtype = first.setdefault(storage_identity(model_tensors[key]), key), model_tensors[key].dtype
        if twin == key:
            value = read(stored)
            values[key] = value.to(dtype) if casts and not isinstance(value, LazyTensor) else value
        elif stored != chosen[twin] and not torch.equal(values[twin].to(dtype), read_tensor(stored).to(dtype)):
            raise StagewiseError(
                f"holds different values for {twin} and {key}, which the model ties. Ignore one of them."
            )
    return values
