"""The data of earlier stages, and how far each had come. The members of a Mix continue from there."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.data.member_orders import Given, GivenInPasses, GivenInQuotas
from stagewise.data.orders import quota_edges
from stagewise.data.position import DataPosition
from stagewise.data.seeds import derive_seed
from stagewise.plan.mixture_members import Members, members_in


def order_key(seed: int, position: DataPosition) -> int:
    """The key from which all randomness of a stage's training data is derived."""
    return derive_seed(seed, "order", position.origin)


def shard_key(key: int, shard: int) -> int:
    return derive_seed(key, "shard", shard)


def with_past(position: DataPosition, settings: Settings, sizes: list[int]) -> list[dict[str, Any]]:
    """Return `DataPosition.earlier` for a stage that has other data than the one that ended at `position`.

    `sizes` are those of that stage's indexed datasets.
    """
    earlier = list(position.earlier or ())
    members = position.members or members_in(settings)
    is_in_order = position.stream is None and settings.loader.shuffle is False
    has_begun = position.stream is not None or (position.epoch, position.samples) > (position.first_epoch, 0)
    if members and members["identities"] and has_begun and not is_in_order:
        place = dataclasses.replace(position, members=dict(members), earlier=None, origins=None)
        shards = settings.loader.stream_shards if position.stream else None
        key = order_key(settings.seed, position)
        earlier.append({"position": dataclasses.asdict(place), "key": key, "size": sum(sizes), "shards": shards})
    return earlier


@dataclass(frozen=True, eq=False)
class PastData:
    """One entry of `DataPosition.earlier`."""

    position: DataPosition  # where it ended
    key: int
    size: int  # of all its members, if they are all indexed
    shards: int | None

    @property
    def members(self) -> Members:
        members: Any = self.position.members
        return members  # type: ignore[no-any-return]

    @property
    def division_key(self) -> int:
        """The key with which its streams were divided into shards."""
        return self.members.get("division_key", self.key)

    def stream_of(self, shard: int) -> tuple[int, dict[str, Any] | None]:
        """The key of a shard, or of the whole stream, and its StreamPosition. That is None if it was never read."""
        assert self.position.stream is not None
        if self.shards is None:
            return self.key, self.position.stream
        saved = self.position.stream["shards"].get(shard)
        return shard_key(self.key, shard), saved and saved["stream"]


Uses = list[tuple[PastData, int]]
"""The earlier data that held a dataset, in order, each with the dataset's number in it."""


def uses_of(
    position: DataPosition, identities: Sequence[str], sizes: Sequence[int | None], shards: int | None
) -> list[Uses]:
    """For each member of a Mix, the uses that it continues from. A stream's size is None."""
    found: list[Uses] = [[] for _ in sizes]
    for stored in position.earlier or ():
        past = PastData(**{**stored, "position": DataPosition(**stored["position"])})
        for uses, identity, size in zip(found, identities, sizes, strict=False):
            if identity not in past.members["identities"]:
                continue
            number = past.members["identities"].index(identity)
            fits = _fits(past, number, size, shards)
            if not (fits and past.members["is_mix"]):  # a dataset outside a Mix has started from its beginning
                uses.clear()
            if fits:
                uses.append((past, number))
    return found


def _fits(past: PastData, number: int, size: int | None, shards: int | None) -> bool:
    if size is None:
        return past.position.stream is not None and past.shards == shards
    if not past.members["is_mix"]:
        return past.position.stream is None and past.size == size
    sizes = past.members.get("sizes")
    return sizes is None or sizes[number] == size


def continued_key(key: int, number: int) -> int:
    """The key of a member's order in an indexed Mix that has changed."""
    return derive_seed(key, "continued", number)


def given_in_quotas(
    position: DataPosition, key: int, weights: list[float], count: int, number: int, size: int
) -> Given:
    """What an indexed Mix of `count` samples in an epoch had given of a member when it first changed, or until now."""
    mixed = position.mixed or {}
    epoch, samples = mixed.get("changed_at") or (position.epoch, position.samples)
    edges = quota_edges(mixed.get("weights", weights), count)
    return GivenInQuotas(size, derive_seed(key, 0, 0), number, edges, position.first_epoch, epoch, samples)


def given_by_indexed(past: PastData, number: int, size: int) -> list[Given]:
    """What data without a stream has given of one of its datasets."""
    position, members = past.position, past.members
    if not members["is_mix"]:
        cursor = derive_seed(past.key, 0, 0), (position.epoch, position.samples)
        return [GivenInPasses(size, 1, {0: cursor}, first_pass=position.first_epoch)]
    count = members["samples_per_epoch"] or past.size
    given = [given_in_quotas(position, past.key, members["weights"], count, number, size)]
    if cursors := (position.mixed or {}).get("cursors"):
        given.append(GivenInPasses(size, 1, {0: (continued_key(past.key, number), tuple(cursors[number]))}))
    return given


def samples_given(position: DataPosition, number: int) -> int:
    """How many samples a member of a Mix has given in the stages with this data. Older checkpoints do not say."""
    if position.stream is None:
        return int(position.mixed["given"][number]) if position.mixed else 0
    return sum(stream["members"][number]["given"] for stream in streams_in(position) if "members" in stream)


def streams_in(position: DataPosition) -> list[dict[str, Any]]:
    """The StreamPosition of the whole stream, or of each shard."""
    stream = position.stream or {"shards": {}}
    return [shard["stream"] for shard in stream["shards"].values()] if "shards" in stream else [stream]
