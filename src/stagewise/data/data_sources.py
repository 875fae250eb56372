"""Normalizes the user's datasets, loaders and collections of them into a `DataSource`."""

from __future__ import annotations

import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils import data
from torch.utils.data import DataLoader

from stagewise.data import orders
from stagewise.data.combinators import MODES, Combine, Mix, Weighted
from stagewise.data.hugging_face import is_hugging_face_splits, is_hugging_face_table
from stagewise.errors import StagewiseError, some_of
from stagewise.nested import children, tree_map


@dataclass
class Mixture:
    """A Mix, with its members in a fixed order."""

    names: list[str]
    members: list[Any]
    weights: list[float]
    samples_per_epoch: int | None
    is_shuffled: bool = True  # if not, it gives every sample once, whatever the weights


class MixedStreams(Mixture):
    """A Mix that holds at least one stream."""

    def __iter__(self) -> Iterator[Any]:
        """Yield every sample once, for evaluation."""
        for member in self.members:
            yield from member if is_stream(member) else (member[index] for index in range(len(member)))


@dataclass
class DataPart:
    """One dataset, with its sample order and batching settings."""

    dataset: Any
    order: orders.Order | None  # None for a stream
    collate: Callable[[list[Any]], Any] = data.default_collate
    batch_size: int | None = None  # set if the user gave a DataLoader
    prebatched: bool = False  # each index or item is a whole batch
    by_index_list: bool = False  # each index is a batch sampler's list of indices
    workers: int = 0
    worker_init: Callable[[int], None] | None = None
    mixture: Mixture | None = None

    def samples(self, indices: list[Any]) -> list[Any]:
        if self.by_index_list:
            (indices,) = indices
        if getitems := getattr(self.dataset, "__getitems__", None):
            samples: list[Any] = getitems(indices)
            return samples
        return [self.dataset[index] for index in indices]


@dataclass
class DataSource:
    """The datasets of one split, and how their batches are combined."""

    parts: list[DataPart] = field(default_factory=list)
    shape: Any = 0  # a part's index, or nested lists and dicts of indices
    mode: str = MODES[0]
    provider: Any = None  # what the `data` section has built
    shards: dict[int, Any] = field(default_factory=dict)  # in a shard's source, by the id of each stream, its shard
    # States of the data's own random generators; see own_generators.py.
    origins: dict[str, Any] = field(default_factory=dict)  # by path, the generator's state when first found
    stream_starts: dict[int, Any] = field(default_factory=dict)  # by id, the generator's state when a stream starts

    @property
    def names(self) -> list[str]:
        flat = isinstance(self.shape, dict) and len(self.shape) == len(self.parts)
        return [str(name) for name in (self.shape if flat else range(len(self.parts)))]

    def assemble(self, batches: Sequence[Any]) -> Any:
        """Arrange one batch per part in the nested lists and dicts that the user gave the parts in."""
        return tree_map(batches.__getitem__, self.shape)


def drawn_mixture(source: DataSource) -> Mixture | None:
    """Return the Mix that the data consists of, if its samples are drawn by their weights."""
    mixture = source.parts[0].mixture
    return mixture if len(source.parts) == 1 and mixture and mixture.is_shuffled else None


def member_datasets(dataset: Any) -> list[Any]:
    """Return the members of a `MixedStreams`, or else a list of just the dataset."""
    return dataset.members if isinstance(dataset, MixedStreams) else [dataset]


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, data.IterableDataset) or not (
        hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    )


def set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, data.Subset):
        set_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, data.ConcatDataset | data.ChainDataset):
        for member in dataset.datasets:
            set_epoch(member, epoch)


def as_source(provided: Any, *, shuffle: bool, from_loader_method: bool = False) -> DataSource:
    """Convert a dataset, a loader or a collection of them. Without `shuffle`, each sample comes once, in order."""
    source = DataSource()
    if isinstance(provided, Combine):
        if shuffle and provided.mode not in MODES:
            raise StagewiseError(f'The training data has the mode "{provided.mode}". Use one of {", ".join(MODES)}.')
        source.mode = provided.mode
        provided = provided.datasets

    if is_hugging_face_splits(provided) and shuffle:
        raise StagewiseError(
            f"The training data has several splits: {some_of(provided)}. Choose one of them, as with "
            "load_dataset's `split`. To train on a batch of each, give them to stagewise.Combine one by one."
        )

    def add(item: Any) -> Any:
        """Add the parts in `item`, and return `item` with each part replaced by its index."""
        if _is_collection(item) and isinstance(item, Mapping):
            return {name: add(item[name]) for name in _names(item, from_loader_method)}
        if _is_collection(item):
            numbers = [add(inner) for inner in item]
            return tuple(numbers) if isinstance(item, tuple) else numbers
        source.parts.append(_part(item, shuffle, from_loader_method))
        return len(source.parts) - 1

    source.shape = add(provided)
    for part in source.parts:
        for member in member_datasets(part.dataset):
            use_global_generator(member)
    return source


def _names(mapping: Mapping[Any, Any], keep_order: bool) -> list[Any]:
    """Return the keys, sorted unless `keep_order`: a config's key order is not part of the fingerprint."""
    return list(mapping) if keep_order else sorted(mapping, key=str)


def _is_collection(item: Any) -> bool:
    """Whether `item` is a collection of datasets, as opposed to one dataset such as a list of samples."""
    if isinstance(item, data.Dataset) or not isinstance(item, Mapping | list | tuple) or not item:
        return False
    first = next(iter(item.values() if isinstance(item, Mapping) else item))
    if isinstance(first, data.Dataset | data.DataLoader | Mix | Weighted) or is_hugging_face_table(first):
        return True
    return isinstance(first, Mapping | list | tuple) and _is_collection(first)


def _part(item: Any, shuffle: bool, from_loader_method: bool) -> DataPart:
    if isinstance(item, data.DataLoader):
        return _loader_part(item, shuffle)
    if isinstance(item, Mix):
        return _mix_part(item, shuffle)
    if isinstance(item, Weighted):
        return _weighted_part(item, shuffle)
    if is_stream(item) and not isinstance(item, Iterable):
        raise StagewiseError(
            f"The data is a {type(item).__name__}, not a dataset. It needs __len__ and __getitem__, or __iter__."
        )
    if from_loader_method:  # Lightning accepts any iterable of batches as a loader
        order = None if is_stream(item) else orders.InOrder(item)
        return DataPart(item, order, operator.itemgetter(0), batch_size=1, prebatched=True)
    if is_stream(item):
        return DataPart(item, None)
    return DataPart(item, orders.Shuffled(item) if shuffle else orders.InOrder(item))


def _loader_part(loader: data.DataLoader[Any], shuffle: bool) -> DataPart:
    """Extract a DataLoader's dataset and settings, so that Stagewise can load it in a resumable order."""
    dataset = loader.dataset
    if isinstance(dataset, Mix | Combine | Weighted):
        name = type(dataset).__name__
        raise StagewiseError(
            f"A {name} cannot be put into a DataLoader. Return the {name} itself, and set loader.batch_size."
        )
    sampler = loader.sampler
    part = DataPart(
        dataset,
        None,
        loader.collate_fn,
        loader.batch_size,
        workers=loader.num_workers,
        worker_init=loader.worker_init_fn,
    )
    if loader.batch_size is None and loader.batch_sampler is not None:
        if type(loader.batch_sampler) is not data.BatchSampler:
            order = orders.Sampled(loader.batch_sampler)
            return replace(part, order=order, batch_size=1, prebatched=True, by_index_list=True)
        part.batch_size = loader.batch_sampler.batch_size
        sampler = loader.batch_sampler.sampler
    elif loader.batch_size is None:
        part = replace(part, collate=_ConvertOne(loader.collate_fn), batch_size=1, prebatched=True)
    if not isinstance(dataset, data.IterableDataset):
        part.order = _sampler_order(sampler, dataset, shuffle)
    return part


@dataclass
class _ConvertOne:
    """Collates for a loader with `batch_size=None`, whose items are batches already."""

    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def _sampler_order(sampler: Any, dataset: Any, shuffle: bool) -> orders.Order:
    """Replace PyTorch's built-in samplers with orders that need not list the whole epoch; wrap any other sampler."""
    kind = type(sampler)
    if kind is data.DistributedSampler:
        return orders.Shuffled(dataset) if shuffle and sampler.shuffle else orders.InOrder(dataset)
    if kind in (data.SequentialSampler, data.RandomSampler) and len(sampler) == len(dataset):
        if kind is data.SequentialSampler or not shuffle:
            return orders.InOrder(dataset)
        if not sampler.replacement:
            return orders.Shuffled(dataset)
    if kind is data.WeightedRandomSampler and sampler.replacement:
        return orders.DrawnBySampler(sampler)
    return orders.Sampled(sampler)


def _checked_weights(weights: Any, count: int, owner: str, of_what: str) -> list[float]:
    try:
        numbers = np.asarray(list(weights), dtype=np.float64)
    except (TypeError, ValueError):
        raise StagewiseError(f"The weights of {owner} are not a list of numbers.") from None
    if numbers.shape != (count,):
        raise StagewiseError(f"{owner} has {len(numbers)} weights for {count} {of_what}. Give one for each.")
    if not (np.isfinite(numbers).all() and (numbers >= 0).all() and numbers.sum() > 0):
        raise StagewiseError(f"The weights of {owner} must be finite, non-negative and not all zero.")
    checked: list[float] = numbers.tolist()
    return checked


def _mix_part(mix: Mix, shuffle: bool) -> DataPart:
    datasets, given = dict(children(mix.datasets)), dict(children(mix.weights))
    if isinstance(mix.datasets, Mapping) and not isinstance(mix.weights, Mapping):
        given = {}
    # A stage removes a member by setting it to null.
    names = [name for name in _names(datasets, not isinstance(mix.datasets, Mapping)) if datasets[name] is not None]
    if given.keys() - datasets.keys() - {name for name in given if given[name] is None} or set(names) - given.keys():
        raise StagewiseError(f"Mix needs one weight for each of its datasets: {some_of(names)}.")
    members = [datasets[name] for name in names]
    weights = _checked_weights([given[name] for name in names], len(members), "Mix", "datasets")
    count = int(mix.samples_per_epoch) if mix.samples_per_epoch else None
    if any(is_stream(member) for member in members):
        streams = MixedStreams(list(map(str, names)), members, weights, count)
        return DataPart(streams, None, mixture=streams)
    if not all(len(member) for member in members):
        raise StagewiseError("One of the datasets of Mix is empty.")
    dataset, sizes = data.ConcatDataset[Any](members), [len(member) for member in members]
    order = orders.Interleaved(sizes, weights, count or sum(sizes)) if shuffle else orders.InOrder(dataset)
    return DataPart(dataset, order, mixture=Mixture(list(map(str, names)), members, weights, count, shuffle))


def _weighted_part(weighted: Weighted, shuffle: bool) -> DataPart:
    dataset, weights = weighted.dataset, weighted.weights
    if is_stream(dataset):
        raise StagewiseError("Weighted needs a dataset with __len__ and __getitem__, not a stream.")
    if isinstance(weights, str) and is_hugging_face_table(dataset) and weights in dataset.column_names:
        column = weights
        weights = dataset.with_format(None)[column]
        dataset = dataset.remove_columns(column)  # a collator would pass it on to the model
    if not shuffle:
        return DataPart(dataset, orders.InOrder(dataset))
    if isinstance(weights, str):
        if not hasattr(dataset, weights):
            raise StagewiseError(f'Weighted asks for "{weights}", which {type(dataset).__name__} does not have.')
        found = getattr(dataset, weights)
        weights = found() if callable(found) else found
    weights = _checked_weights(weights, len(dataset), "Weighted", "samples")
    return DataPart(dataset, orders.Drawn(weights, int(weighted.samples_per_epoch or len(dataset))))


class _GlobalGenerator:
    """Draws from the module `random` for webdataset. Unlike that module, it can be pickled."""

    def randint(self, low: int, high: int) -> int:
        return random.randint(low, high)


def _global_seed() -> int:
    return random.getrandbits(31)


def use_global_generator(dataset: Any) -> None:
    """Make webdataset's unseeded shuffling and resampling draw from Python's global generator."""
    library: Any = sys.modules.get("webdataset")
    if not hasattr(library, "DataPipeline"):  # the user may have a module of the same name
        return
    if isinstance(dataset, library.DataPipeline):
        for stage in dataset.pipeline:
            use_global_generator(stage)
    elif isinstance(dataset, DataLoader):
        use_global_generator(dataset.dataset)
    elif isinstance(dataset, library.RandomMix | library.RoundRobin):
        for member in dataset.datasets:
            use_global_generator(member)
    elif isinstance(dataset, library.ResampledShards) and not dataset.deterministic:
        dataset.deterministic, dataset.worker_seed = True, _global_seed
    elif isinstance(dataset, library.filters.FilterFunction) and dataset.f is library.shuffle().f:
        has_seed = len(dataset.args) > 2 or any(dataset.kw.get(name) is not None for name in ("rng", "seed"))
        if not has_seed:
            dataset.kw["rng"] = _GlobalGenerator()
