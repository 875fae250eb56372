"""Random generators that the user's datasets, samplers and collate functions hold or name.

Left alone, each worker would have a copy that repeats the others' draws, and a resume would start them again. So they
are seeded for each batch, from its position and from their origin: the state in which training first found them, which
holds the user's own seed. Loading leaves them as they were, as the model may draw from them too.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from stagewise.data.data_sources import DataSource, member_datasets
from stagewise.data.hugging_face import users_functions
from stagewise.data.orders import Sampled
from stagewise.data.prepared import Prepared
from stagewise.data.seeds import derive_seed, fixed_entropy, is_unseeded, reseed
from stagewise.user_state.generators import Generator, generators_in, seed, set_state, state_of
from stagewise.user_state.owners import is_shared

States = dict[str, Any]
"""Of generators, by their paths."""

AFTER_SETUP = "after setup: "
"""Before a path in the origins: what `worker_init_fn`, `set_epoch` and a first load make of that generator."""


class OwnGenerators:
    """Those that some objects reach."""

    def __init__(self, roots: Mapping[str, Any], origins: States) -> None:
        self.roots = roots
        self.origins = origins
        self.found: dict[str, Generator] = {}
        self.seeds: dict[str, int] = {}

    def find(self) -> bool:
        """Look for them again, as the user's code may make new ones. Returns whether it has."""
        before, self.found = self.found, generators_in(self.roots)
        for path in self.found.keys() - self.seeds.keys():
            self.seeds[path] = derive_seed(path, repr([self.origins.get(path), self.origins.get(AFTER_SETUP + path)]))
        return any(generator is not before.get(path) for path, generator in self.found.items())

    def states(self) -> States:
        return {path: state_of(generator) for path, generator in self.found.items()}

    def seeded_states(self, key: int) -> States:
        with self._restored():
            self.seed(key)
            return self.states()

    def seed(self, key: int) -> None:
        for path, generator in self.found.items():
            seed(generator, derive_seed(key, self.seeds[path]))

    @contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        """In here, these, the global generators and new ones without a seed all draw by `key`."""
        with self._restored(), fixed_entropy():
            self.seed(key)
            reseed(key)
            yield

    @contextmanager
    def running_on(self, states: States) -> Iterator[None]:
        """In here, they go on from `states`, which then holds how far they have come. That is for a stream."""
        with self._restored(), fixed_entropy():
            for path, generator in self.found.items():
                set_state(generator, states[path])
            yield
            states.update(self.states())

    @contextmanager
    def _restored(self) -> Iterator[None]:
        before = [(generator, state_of(generator)) for generator in self.found.values()]
        try:
            yield
        finally:
            for generator, state in before:
                set_state(generator, state)


def _within(dataset: Any) -> Iterator[Any]:
    """The dataset, and what the search for generators would not reach in it."""
    yield dataset
    yield from users_functions(dataset)
    if isinstance(dataset, Subset | Prepared):
        yield from _within(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from _within(member)


def roots_of(source: DataSource, *, datasets: bool = True, collates: bool = True) -> dict[str, Any]:
    roots = {}
    for number, part in enumerate(source.parts):
        if datasets:
            within = (found for member in member_datasets(part.dataset) for found in _within(member))
            roots.update({f"dataset {number} {position}": found for position, found in enumerate(within)})
            roots[f"sampler {number}"] = getattr(part.order, "sampler", None)
        if collates:
            roots[f"collate {number}"] = getattr(part.collate, "convert", part.collate)
    return roots


def note_origins(source: DataSource, origins: States, *, rebuilt_at: int = 0) -> None:
    """Give the source its `origins`, after adding those that are new. `rebuilt_at` is the epoch of a later build."""
    source.origins = origins
    generators = OwnGenerators(roots_of(source), origins)
    generators.find()
    for path, generator in generators.found.items():
        state = state_of(generator)
        if is_shared(path) and is_unseeded(generator):  # it was made at an import
            state = _state_after_seed(generator, derive_seed(path))
        origin = origins.setdefault(path, state)
        if not rebuilt_at:
            state = origin
        elif is_shared(path) or state == origin:  # or a stream would repeat the draws of its first build
            state = _state_after_seed(generator, derive_seed(repr(origin), rebuilt_at))
        source.stream_starts[id(generator)] = state
    for part in source.parts:
        if isinstance(part.order, Sampled):
            part.order.seed_with(OwnGenerators(generators.roots, origins))


def reseed_for_shard(shard: DataSource, key: int) -> None:
    """Give a shard draws of its own from the generators that it has in common with the whole stream."""
    starts = shard.stream_starts
    shard.stream_starts = {
        id(generator): _state_after_seed(generator, derive_seed(key, repr(starts[id(generator)])))
        for generator in generators_in(roots_of(shard, collates=False)).values()
        if id(generator) in starts
    }


def _state_after_seed(generator: Generator, key: int) -> Any:
    before = state_of(generator)
    seed(generator, key)
    state = state_of(generator)
    set_state(generator, before)
    return state
