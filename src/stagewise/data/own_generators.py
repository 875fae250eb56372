"""Seeds the random generators that the user's datasets, samplers and collate functions hold or refer to.

Without this, every worker's copy would make the same draws, and a resume would restart them. So they are seeded for
each batch, from its position and from their origin: the state in which training first found them, which reflects the
user's seed. Their states are restored after loading, as the model may draw from them too.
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
"""Generator states, by the generator's path."""

AFTER_SETUP = "after setup: "
"""Prefix of the origins that describe a generator after `worker_init_fn`, `set_epoch` and the first load."""


class OwnGenerators:
    """The random generators that are reachable from `roots`."""

    def __init__(self, roots: Mapping[str, Any], origins: States) -> None:
        self.roots = roots
        self.origins = origins
        self.found: dict[str, Generator] = {}
        self.seeds: dict[str, int] = {}

    def find(self) -> bool:
        """Search for generators again, as user code may create new ones. Return whether any is new."""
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
        """Context in which `key` seeds these generators, the global ones, and new ones created without a seed."""
        with self._restored(), fixed_entropy():
            self.seed(key)
            reseed(key)
            yield

    @contextmanager
    def continuing_from(self, states: States) -> Iterator[None]:
        """Context in which a stream's generators continue from `states`, which is updated on exit."""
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
    """Yield the dataset, and the objects in it that the search for generators would miss."""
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
    """Add new generators to `origins`, and attach it to the source. `rebuilt_at` is the epoch of a rebuild, or 0."""
    source.origins = origins
    generators = OwnGenerators(roots_of(source), origins)
    generators.find()
    for path, generator in generators.found.items():
        state = state_of(generator)
        if is_shared(path) and is_unseeded(generator):  # it was created at import time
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
    """Reseed the generators that a shard has in common with the whole stream, so that each shard draws differently."""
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
