"""The ramps of the training data: which step each batch is loaded for, and the attributes that are set meanwhile."""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from stagewise.config.ramps import BATCH_SIZE, MIXTURE_WEIGHTS, Points, Ramp, kind_of, ramps_of
from stagewise.data.data_sources import DataSource, is_stream, member_datasets
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.user_state.attribute_paths import Attribute
from stagewise.user_state.attribute_reads import decides_length
from stagewise.user_state.owners import Search

_COLLATE = "loader.collate."


class DataSchedule:
    """Workers load ahead, so they count turns. A turn is the data of one step of this attempt, trained or skipped."""

    def __init__(
        self, section: Mapping[str, Points], first_step: int = 0, skips: Mapping[int, int] | None = None
    ) -> None:
        """`skips` maps a step of the run to the number of turns that are skipped after it."""
        self.first_step = first_step
        self.skips = sorted((at, count) for at, count in (skips or {}).items() if at >= first_step)
        self.batch_sizes = ramps_of(section).get(BATCH_SIZE)
        self.ramps = ramps_of(section, "mixture weight", "data attribute")  # those that decide samples
        self.points: dict[str, Points] = {key: dict(section[key]) for key in self.ramps}

    def step_of(self, turn: int) -> int:
        """The number of steps that are trained before the turn. It decides the turn's values."""
        step = self.first_step + turn
        for at, count in self.skips:
            if step > at:
                step = max(at, step - count)
        return step

    def held_at(self, turn: int) -> "DataSchedule":
        """A schedule whose turns all have the values of this one."""
        held = copy.copy(self)
        held.first_step = self.step_of(turn)
        held.skips = [(held.first_step, sys.maxsize)]
        return held

    def turn_of(self, step: int) -> int:
        """The turn that is trained after `step` steps."""
        return step - self.first_step + sum(count for at, count in self.skips if at <= step)

    def batch_size(self, turn: int, default: int) -> int:
        return int(self.batch_sizes.at(self.step_of(turn))) if self.batch_sizes else default


def weights_at(ramps: Mapping[str, Ramp], step: int, names: list[str], unramped: list[float]) -> list[float]:
    """The weights of a mixture's members."""
    keys = (MIXTURE_WEIGHTS + name for name in names)
    weights = [ramps[key].at(step) if key in ramps else weight for key, weight in zip(keys, unramped, strict=True)]
    if not any(weights):
        raise StagewiseError(f"The ramps leave all weights of the Mix at 0 at step {step}. Keep one above 0.")
    return weights


class DataAttributes:
    """Sets the ramped attributes around a load, and then puts them back.

    So a worker sets them in its own copy of the data, and validation sees them as they were built.
    """

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.found: dict[str, list[Attribute]] = {}

    def _find(self, key: str) -> list[Attribute]:
        """Return the attribute, and the same one in a shard's copy of its stream."""
        if key in self.found:
            return self.found[key]
        if key.startswith(_COLLATE):
            root, names = self.source.parts[0].collate, key.removeprefix(_COLLATE).split(".")
        else:
            root, names = self.source.provider, key.split(".")[1:]
        found = self.found[key] = [Attribute.find(root, ".".join(names))]
        for depth, holder in enumerate(found[0].path):
            if id(holder) in self.source.shards:
                with suppress(StagewiseError):  # a shard may read from the whole stream instead
                    found.append(Attribute.find(self.source.shards[id(holder)], ".".join(names[depth:])))
        return found

    def at(self, ramps: Mapping[str, Ramp], step: int) -> AbstractContextManager[None]:
        """Context in which the attributes have their values for a step. Other ramps are ignored."""
        own = [key for key in ramps if not self._is_mixture_weight(key)]
        return self._set([(one, ramps[key]) for key in own for one in self._find(key)], step) if own else nullcontext()

    def value_of(self, key: str) -> Any:
        """The attribute's value outside of a load."""
        return self._find(key)[0].get()

    def logged(self, ramps: Mapping[str, Ramp], step: int) -> dict[str, float]:
        own = [key for key in ramps if not self._is_mixture_weight(key)]
        return {key: ramps[key].like(self.value_of(key), step) for key in own}

    def _is_mixture_weight(self, key: str) -> bool:
        return key.startswith(MIXTURE_WEIGHTS) and any(part.mixture for part in self.source.parts)

    @contextmanager
    def _set(self, ramped: list[tuple[Attribute, Ramp]], step: int) -> Iterator[None]:
        before = [attribute.get() for attribute, _ in ramped]
        for (attribute, ramp), value in zip(ramped, before, strict=True):
            attribute.set(ramp.like(value, step))
        try:
            yield
        finally:
            for (attribute, _), value in zip(ramped, before, strict=True):
                attribute.set(value)

    def check(self, key: str, ramp: Ramp) -> None:
        """Raise an error that follows the ramp's name, if the ramp cannot take effect on this data."""
        parts = self.source.parts
        if len(parts) > 1 and (kind_of(key) == "batch size" or self._is_mixture_weight(key)):
            raise StagewiseError("cannot apply to several loaders, or within a Combine. Change it in a new stage.")
        if kind_of(key) == "batch size":
            return
        if self._is_mixture_weight(key):
            self._check_member(key.removeprefix(MIXTURE_WEIGHTS))
            return
        (attribute,) = self._find(key)
        samplers = [getattr(part.order, "sampler", None) for part in parts]
        if any(holder is sampler for holder in attribute.path for sampler in samplers):
            raise StagewiseError("names a sampler, which is read once in an epoch. Set it in an epoch's hook instead.")
        roots = [one for part in parts for one in (*member_datasets(part.dataset), part.collate)]
        attribute.refuse_unread(Search(in_data=True).owners({str(at): one for at, one in enumerate(roots)}).values())
        sizes = self._sizes()
        for step in ramp.steps:
            with self.at({key: ramp}, step):
                if self._sizes() != sizes:
                    raise StagewiseError(
                        "changes the number of samples, which must stay the same within an epoch. Change it in a new "
                        "stage, or build the data again with loader.rebuild_every_epochs."
                    )

    def can_be_ramped(self, key: str) -> bool:
        """Whether a ramp would be accepted, as far as the objects on the key's path show that."""
        if self._is_mixture_weight(key):
            return True
        attribute = self._find(key)[0]
        return attribute.is_read([]) and not decides_length(attribute.path[-1], attribute.name)

    def _check_member(self, name: str) -> None:
        mixture = self.source.parts[0].mixture
        assert mixture is not None
        if name not in mixture.names:
            hint = did_you_mean(name, mixture.names) or f" It has: {some_of(mixture.names)}."
            raise StagewiseError(f'names "{name}", which the Mix does not have.{hint}')
        if not mixture.is_shuffled:
            raise StagewiseError("would have no effect, as a Mix ignores its weights with loader.shuffle: false.")

    def _sizes(self) -> list[int]:
        parts = self.source.parts
        members = [one for part in parts for one in (part.mixture.members if part.mixture else [part.dataset])]
        return [len(member) for member in members if not is_stream(member)]
