"""Tells the datasets of a config apart, so that a member of a Mix is recognised in a later stage."""

from typing import Any, NotRequired, TypedDict

from stagewise.config.schema.ramp_checks import MIX
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.nested import children
from stagewise.plan.fingerprints import digest


class Members(TypedDict):
    """The datasets of a training split: those of a Mix, or a single one. Checkpoints store these keys."""

    is_mix: bool
    names: list[str]
    identities: list[str]
    weights: list[float]
    samples_per_epoch: int | None
    # Only training knows these:
    sizes: NotRequired[list[int | None]]  # None for a stream
    division_key: NotRequired[int]  # with which its streams were divided into shards


def identities_of(descriptions: list[Any], settings: Settings) -> list[str]:
    """Return a digest for each member. With another seed, or data that is built again, it counts as another dataset."""
    if settings.loader.rebuild_every_epochs:
        return []
    holdout = settings.holdout.model_dump(exclude_defaults=True)
    return [
        digest([one, descriptions[:number].count(one), settings.seed, holdout])
        for number, one in enumerate(descriptions)
    ]


def members_in(settings: Settings) -> Members | None:
    """Return the members as the config has them, in the order in which training reads them.

    A function that returns a Mix looks like a single dataset here.
    """
    spec = settings.split("training")
    if spec is None:
        return None
    datasets, weights = spec.get("datasets"), spec.get("weights")
    is_written_out = all(isinstance(one, list | dict) and TARGET not in one for one in (datasets, weights))
    if spec[TARGET] != MIX or not is_written_out:
        identities = identities_of([spec], settings)
        return Members(is_mix=False, names=[""], identities=identities, weights=[1], samples_per_epoch=None)
    assert datasets is not None
    assert weights is not None
    names = [name for name, member in children(datasets) if member is not None]
    names = sorted(names, key=str) if isinstance(datasets, dict) else names
    return Members(
        is_mix=True,
        names=list(map(str, names)),
        identities=identities_of([datasets[name] for name in names], settings),
        weights=[float(weights[name]) for name in names],
        samples_per_epoch=int(spec.get("samples_per_epoch") or 0) or None,
    )
