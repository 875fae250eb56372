"""The members of the Mix that a stage trains on: who they are, where they continue from, and how far they have come."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from stagewise.config.ramps import Ramp
from stagewise.config.schema.settings import Settings
from stagewise.data.data_sources import Mixture, is_stream
from stagewise.data.loading.repeatability import call_in_child, sketch_of
from stagewise.data.loading.workers import outside_worker
from stagewise.data.past_data import samples_given, streams_in, uses_of
from stagewise.data.position import DataPosition
from stagewise.data.ramped_data import weights_at
from stagewise.data.seeds import fixed_entropy, reseed
from stagewise.plan.mixture_members import Members, identities_of, members_in

_TIMEOUT_SECONDS = 600
_IDENTIFYING_SAMPLES = 8


class MixMembers:
    def __init__(self, mixture: Mixture, settings: Settings, position: DataPosition) -> None:
        """`settings` are the fingerprinted ones."""
        self.mixture = mixture
        self.sizes = [None if is_stream(member) else len(member) for member in mixture.members]
        self.identities = position.members["identities"] if position.members else _identities(mixture, settings)
        shards = settings.loader.stream_shards if None in self.sizes else None
        self.uses = uses_of(position, self.identities, self.sizes, shards)

    def described(self, division_key: int) -> dict[str, Any]:
        """Return `DataPosition.members`."""
        mixture = self.mixture
        return dict(
            Members(
                is_mix=True,
                names=mixture.names,
                identities=self.identities,
                weights=mixture.weights,
                samples_per_epoch=mixture.samples_per_epoch,
                sizes=self.sizes,
                division_key=division_key,
            )
        )

    def notices(self) -> Iterator[str]:
        """At the start of a stage whose data differs from its parent's."""
        for name, uses in zip(self.mixture.names, self.uses, strict=True):
            yield (
                f'"{name}" continues from its place in an earlier stage.'
                if uses
                else f'"{name}" starts from its beginning.'
            )

    def metrics(self, position: DataPosition, ramps: Mapping[str, Ramp], step: int) -> dict[str, float]:
        """Return each member's share of the step that has ended at `position`, and its passes so far."""
        names = self.mixture.names
        weights = weights_at(ramps, step, names, self.mixture.weights)
        shares = {f"share/{name}": weight / sum(weights) for name, weight in zip(names, weights, strict=True)}
        return shares | {f"passes/{name}": self._passes(position, number) for number, name in enumerate(names)}

    def _passes(self, position: DataPosition, number: int) -> float:
        """Of a stream without a length, only whole passes are known."""
        member, uses = self.mixture.members[number], self.uses[number]
        if not isinstance(member, Sized) or not len(member):
            first = next((past.position.first_epoch for past, _ in uses[:1] if not past.members["is_mix"]), 0)
            read = [stream["members"][number]["passes"] for stream in streams_in(position) if "members" in stream]
            return statistics.fmean(read or [first]) - first
        given = samples_given(position, number)
        for past, then in uses:
            ended = past.position
            is_mix = past.members["is_mix"]
            given += (
                samples_given(ended, then)
                if is_mix
                else (ended.epoch - ended.first_epoch) * len(member) + ended.samples
            )
        return given / len(member)


def _identities(mixture: Mixture, settings: Settings) -> list[str]:
    """The members of a Mix that a function has built are known by their names, and their sizes or first samples."""
    if (written := members_in(settings)) and written["is_mix"]:
        return written["identities"]
    contents = [_first_samples(member) if is_stream(member) else len(member) for member in mixture.members]
    return identities_of(list(zip(mixture.names, contents, strict=True)), settings)


def _first_samples(stream: Any) -> object:
    def read() -> object:
        reseed(0)
        with fixed_entropy():
            samples = list(itertools.islice(outside_worker(lambda: iter(stream)), _IDENTIFYING_SAMPLES))
        exact, _, norm = sketch_of(samples)
        return exact, f"{norm:.3g}"  # another machine may round differently

    return call_in_child(read, _TIMEOUT_SECONDS)
