"""Sample-by-sample readers that can report their position, for training data that includes a stream."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol, cast

import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from stagewise.data import orders
from stagewise.data.data_sources import DataPart, set_epoch
from stagewise.data.hugging_face import shuffle_buffers
from stagewise.data.loading.workers import unchanged
from stagewise.errors import StagewiseError


class Reader(Protocol):
    """Reads one part of the training data."""

    stateful: bool  # whether `state` works; if not, a resume replays the samples up to its position

    def read(self, epoch: int, state: Any = None) -> Iterator[Any]:
        """Return the epoch's samples, from its start or from `state`."""

    def state(self) -> Any: ...


class StreamReader:
    """Reads an iterable, and uses its `state_dict` where that can be trusted."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        has_state = isinstance(dataset, IterableDataset) and hasattr(dataset, "state_dict")
        self.stateful = has_state and not shuffle_buffers(dataset)

    def read(self, epoch: int, state: Any = None) -> Iterator[Any]:
        set_epoch(self.dataset, epoch)
        if not self.stateful:
            return iter(cast(Iterable[Any], self.dataset))
        self.loader = StatefulDataLoader(
            self.dataset, batch_size=None, collate_fn=unchanged, generator=torch.Generator()
        )
        if state is not None:
            self.loader.load_state_dict(copy.deepcopy(state))
        return iter(cast(Iterable[Any], self.loader))

    def state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict())


class IndexReader:
    """Reads an indexed dataset that is combined with a stream."""

    stateful = True

    def __init__(self, part: DataPart, order: orders.Order, key: int) -> None:
        self.part = part
        self.order = order
        self.key = key
        self.position = 0

    def read(self, epoch: int, state: Any = None) -> Iterator[Any]:
        set_epoch(self.part.dataset, epoch)
        self.position = state or 0
        return self._samples(epoch, self.order.size(self.key, epoch))

    def _samples(self, epoch: int, size: int) -> Iterator[Any]:
        while self.position < size:
            self.position += 1
            yield from self.part.samples(self.order.take(self.key, epoch, self.position - 1, self.position))

    def state(self) -> int:
        return self.position


class Cycle:
    """A reader that starts its next pass when it runs out."""

    def __init__(self, reader: Reader, first_pass: int, state: Any = None) -> None:
        self.reader = reader
        self.passes: int
        self.passes, inner = state or (first_pass, None)
        self.samples = reader.read(self.passes, inner)

    def take(self) -> Any:
        for _ in range(2):  # the rest of this pass, and then a whole one
            with suppress(StopIteration):
                return next(self.samples)
            self.passes += 1
            self.samples = self.reader.read(self.passes)
        raise StagewiseError("One of the training datasets yields no sample.")

    def state(self) -> Any:
        return self.passes, self.reader.state()


class ZipReader:
    """Yields one sample from each reader at a time, until the shortest or the longest is exhausted."""

    def __init__(self, readers: Sequence[Reader], until_longest: bool) -> None:
        self.readers = readers
        self.stateful = all(reader.stateful for reader in readers)
        self.until_longest = until_longest
        self.cycles: list[Cycle] = []

    def read(self, epoch: int, state: Any = None) -> Iterator[Any]:
        states = state or [None] * len(self.readers)
        self.cycles = [Cycle(reader, epoch, saved) for reader, saved in zip(self.readers, states, strict=True)]
        return self._samples(epoch)

    def _samples(self, epoch: int) -> Iterator[Any]:
        while True:
            samples = [cycle.take() for cycle in self.cycles]
            have_run_out = [cycle.passes > epoch for cycle in self.cycles]
            is_over = all(have_run_out) if self.until_longest else any(have_run_out)
            if is_over:
                return
            yield samples

    def state(self) -> Any:
        return [cycle.state() for cycle in self.cycles]
